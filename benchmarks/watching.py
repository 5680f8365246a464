"""What a run's length costs: the commands that read a long log, and a checkpoint after many others."""

import contextlib
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.harness import Figures, compare, figures_in, print_row
from tests.storage.test_run_directory import commit
from tests.support import eventually, write
from tests.view.runs import MadeUpRun
from trainwire._run.storage.run_directory import LOG_FILE, SUMMARY_FILE, RunDirectory
from trainwire._run.view.summary import Summarizer, SummaryKeeper

MANY_CHECKPOINTS = """
    import pathlib, tempfile, time, trainwire

    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "weights").write_bytes(bytes(1000))
        for step in range(100):
            started = time.perf_counter()
            trainwire.report({"step": step, "loss": 0.5}, checkpoint=trainwire.Checkpoint(folder))
            print("SAVED", 1000 * (time.perf_counter() - started))
"""


def printing_run(folder: Path, lines: int) -> Path:
    """Of 8 ranks. Rank 0 prints and reports at each step, and rank 1 prints once. The driver's code sums it up."""
    run, log = MadeUpRun(folder, each=4).start(), folder / LOG_FILE
    with contextlib.closing(SummaryKeeper(log)):
        run.add("output", rank=1, host="node0", stream="stdout", text="loading the data")
        for step in range(lines // 10):
            run.train([step], lambda step: {"loss": 1 / (1 + step), "step": step}, ranks=[0])
            for batch in range(10):
                run.add("output", rank=0, host="node0", stream="stdout", text=f"step {step}, batch {batch}: loss 0.51")
            if step % 100 == 0:
                run.measure().add("checkpoint", name=f"checkpoint_{step:06d}", metrics={"step": step}, bytes=1 << 30)
        run.end()
        # A driver logs far more slowly than this, and so stays close.
        eventually(lambda: log.stat().st_size - Summarizer(log).summary.offset < 2**21)
    return folder


def seconds_of(command: str, folder: Path) -> float:
    started = time.perf_counter()
    words = [sys.executable, "-m", "trainwire", *command.split(), folder]
    subprocess.run(words, cwd=folder.parent, check=True, capture_output=True)
    return time.perf_counter() - started


def long_log(repeats: int) -> None:
    commands = ("status", "show", "logs --tail 20", "logs --tail 20 --rank 1", "why", "show --html page.html")

    def read(folder: Path) -> Figures:
        return {f"{command}, s": seconds_of(command, folder) for command in commands}

    with tempfile.TemporaryDirectory() as storage:
        runs = {f"{lines:,} lines": printing_run(Path(storage, str(lines)), lines) for lines in (2_000_000, 200)}
        compare("Reading a run", {name: functools.partial(read, folder) for name, folder in runs.items()}, repeats)
        long, _ = runs.values()
        (long / SUMMARY_FILE).unlink()
        print_row("show, with no summary yet, s", [seconds_of("show", long)], "")
        print_row("show again, s", [seconds_of("show", long)], "")


def many_checkpoints(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as storage:
        script = write(Path(storage, "project", "many.py"), MANY_CHECKPOINTS)
        with contextlib.closing(RunDirectory(storage, "long")) as run, mock.patch("os.fsync"):  # to fill it quickly
            for number in range(2000):
                commit(run, str(number))

        def save(name: str | None) -> Figures:
            words = [sys.executable, "-m", "trainwire", "run", "--workers=1", f"--storage-path={storage}"]
            words += [f"--name={name}"] if name else []
            ran = subprocess.run([*words, script], cwd=script.parent, check=True, capture_output=True, text=True)
            return {"report(), ms": statistics.median(figures_in(ran.stdout, "SAVED"))}

        ways = {"from number 2,000": functools.partial(save, "long"), "from number 1": functools.partial(save, None)}
        compare("100 checkpoints of 1 kB, all kept", ways, repeats)
