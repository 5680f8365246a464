"""Starts steps_job.py in several ways, has them train in turns, and compares each with the first."""

import contextlib
import json
import re
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness import ONE_THREAD, in_turns, output_of, paired_ratio, print_row
from tests.lab import Lab
from tests.lab.hosts import Started
from tests.support import eventually

JOB = Path(__file__).with_name("steps_job.py")


class Jobs(contextlib.AbstractContextManager):
    """Long-lived jobs that sleep between their turns, so that the runs to be compared lie seconds apart."""

    def __init__(self, ways: Mapping[str, tuple[Lab, str]], **env: str) -> None:
        """Each command gets one more argument, for `turns.serve`."""
        self._folder = tempfile.TemporaryDirectory()
        self._signals = {way: Path(self._folder.name, str(number)) for number, way in enumerate(ways)}
        self._turns = dict.fromkeys(ways, 0)
        self._started: dict[str, list[Started]] = {}
        for way, (lab, command) in ways.items():
            line, variables = f"{command} {self._signals[way]}", ONE_THREAD | env
            starts_all_hosts = "trainwire run" in command and "--nnodes" not in command
            self._started[way] = (
                [lab.hosts[0].start(line, **variables)] if starts_all_hosts else lab.start_each(line, **variables)
            )
            _await_line(self._started[way], "READY")

    def take_turn(self, way: str, task: str = "train") -> list[float]:
        turn = self._signal(way, task)
        return [float(word) for word in _await_line(self._started[way], rf"TURN {turn} (.+)\n")[1].split()]

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._folder:
            if not error_type:
                for way, job in self._started.items():
                    self._signal(way, "")
                    output_of(*job)

    def _signal(self, way: str, task: str) -> int:
        turn, self._turns[way] = self._turns[way], self._turns[way] + 1
        self._signals[way].write_text(task)
        self._signals[way].rename(f"{self._signals[way]}.{turn}")
        return turn


def compare(title: str, ways: Mapping[str, tuple[Lab, str]], repeats: int) -> None:
    rates: dict[str, list[float]] = {way: [] for way in ways}
    with Jobs(ways) as jobs:
        for way in in_turns(ways, repeats):
            rates[way] += jobs.take_turn(way)
    print_rates(title, rates)


def print_rates(title: str, rates: Mapping[str, Sequence[float]]) -> None:
    print(f"{title}, steps per second")
    baseline = next(iter(rates.values()))
    for way, runs in rates.items():
        print_row(way, runs, "" if runs is baseline else f"ratio {paired_ratio(runs, baseline)}")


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

    return eventually(look, seconds=900)
