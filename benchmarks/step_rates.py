"""Starts steps_job.py in several ways, has them train in turns, and compares each with the first."""

import json
import math
import re
import shlex
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness import ONE_THREAD, print_row
from tests.lab import Lab
from tests.lab.hosts import Started
from tests.support import eventually

JOB = Path(__file__).with_name("steps_job.py")


def compare(title: str, ways: Mapping[str, tuple[Lab, str]], repeats: int) -> None:
    """A job sleeps between its turns, so that the runs to be compared lie seconds apart."""
    rates: dict[str, list[float]] = {way: [] for way in ways}
    with tempfile.TemporaryDirectory() as folder:
        signals = {way: Path(folder, str(number)) for number, way in enumerate(ways)}
        jobs = {}
        for way, (lab, command) in ways.items():
            line, is_on_ray = f"{command} {repeats} {signals[way]}", "trainwire run" in command
            jobs[way] = [lab.hosts[0].start(line, **ONE_THREAD)] if is_on_ray else lab.start_each(line, **ONE_THREAD)
            _await_line(jobs[way], "READY")
        for turn in range(repeats):
            for way, job in jobs.items():
                Path(f"{signals[way]}.{turn}").touch()
                rates[way].append(float(_await_line(job, rf"TURN {turn} (\S+)\n")[1]))
        for way, job in jobs.items():
            Path(f"{signals[way]}.{repeats}").touch()
            for process in job:
                assert process.wait().code == 0, process.output
    print(f"{title}, steps per second")
    baseline = next(iter(rates.values()))
    for way, runs in rates.items():
        print_row(way, runs, "" if runs is baseline else _ratio(runs, baseline))


def _ratio(runs: Sequence[float], baseline: Sequence[float]) -> str:
    """Turn by turn, since the machine's own speed drifts. With the median's 95% interval, by the sign test."""
    ratios = sorted(ours / theirs for ours, theirs in zip(runs, baseline, strict=True))
    outside = max(0, int(len(ratios) / 2 - math.sqrt(len(ratios))))
    return f"ratio {statistics.median(ratios):.3f} ({ratios[outside]:.3f}-{ratios[-1 - outside]:.3f})"


def tf_config(lab: Lab) -> str:
    """As a word for the shell, which fills in the index."""
    cluster = {"worker": [f"{host.address}:12345" for host in lab.hosts]}
    text = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": None}})
    return "$NODE_RANK".join(map(shlex.quote, text.split("null")))


def _await_line(job: list[Started], pattern: str) -> re.Match[str]:
    def look() -> re.Match[str] | None:
        for started in job:
            assert started.process.poll() is None, started.output
        return re.search(pattern, job[0].output)

    return eventually(look, seconds=300)
