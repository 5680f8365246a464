"""Starts steps_job.py in several ways, has them train in turns, and compares each with the first."""

import json
import re
import shlex
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness import ONE_THREAD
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
    baseline = statistics.median(next(iter(rates.values())))
    for way, runs in rates.items():
        median = statistics.median(runs)
        print(f"  {way}: {median:.2f} ({min(runs):.2f}-{max(runs):.2f}), ratio {median / baseline:.3f}", flush=True)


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
