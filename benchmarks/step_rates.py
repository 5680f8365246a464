"""Runs steps_job.py in several ways, in turns, and compares each with the first."""

import re
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path

from tests.lab import Lab

JOB = Path(__file__).with_name("steps_job.py")


def compare(title: str, ways: Mapping[str, tuple[Lab, str]], repeats: int) -> None:
    rates: dict[str, list[float]] = {way: [] for way in ways}
    for way, (lab, command) in list(ways.items()) * repeats:
        results = lab.run_each(command, OMP_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1")
        assert all(result.code == 0 for result in results), results
        rates[way].append(float(re.findall(r"STEPS_PER_S (\S+)", results[0].output)[0]))
        print(f"{title}, {way}: {rates[way][-1]:.3f}", file=sys.stderr)
    print(f"{title}, steps per second")
    baseline = statistics.median(next(iter(rates.values())))
    for way, runs in rates.items():
        median = statistics.median(runs)
        print(f"  {way}: {median:.2f} ({min(runs):.2f}-{max(runs):.2f}), ratio {median / baseline:.3f}", flush=True)
