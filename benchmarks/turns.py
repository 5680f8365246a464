"""A job's side of `step_rates.Jobs`."""

import itertools
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path


def serve(signal: str, take_turn: Callable[[str], Sequence[float]]) -> None:
    """Sleeps until it is given a task, and prints the figures. It returns only when all jobs are done."""
    print("READY", flush=True)
    for turn in itertools.count():
        while not os.path.exists(f"{signal}.{turn}"):
            time.sleep(0.05)
        if not (task := Path(f"{signal}.{turn}").read_text()):
            return
        figures = " ".join(map(str, take_turn(task)))
        print(f"TURN {turn} {figures}\n", end="", flush=True)  # one write, so that ranks do not mix
