"""`Progress`: goodput under faults beside torchrun and checkpoints, its cost with no fault, and a large hand-over."""

import functools
import re
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import HERE, ONE_THREAD, Figures, compare, figures_in, output_of, paired_ratio, print_row
from tests.lab import Host, Lab, networks
from tests.lab.joined import SECRET
from tests.support import FLAGS, eventually

KILL_EVERY_S, KILLS, WORKERS = 15, 3, 2
LONGEST_STEP = 5  # times the median; the rest of a longer one is waiting
GOODPUT_JOB, JOB = HERE / "goodput_job.py", HERE / "progress_job.py"
ENV = {"TRAINWIRE_SECRET": SECRET, **ONE_THREAD}


def goodput(repeats: int) -> None:
    commands = {
        "trainwire": f"trainwire run --workers {WORKERS} --max-restarts -1 {GOODPUT_JOB} trainwire",
        # Its best case: one agent sees the death at once. Without the variable, Gloo meets the last attempt's keys.
        "torchrun and checkpoints": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 "
        f"torchrun --standalone --nproc-per-node {WORKERS} --max-restarts 99 {GOODPUT_JOB} checkpoints",
    }
    ways = {name: functools.partial(_under_faults, command) for name, command in commands.items()}
    compare(f"One of {WORKERS} workers is killed every {KILL_EVERY_S} s", ways, repeats)


def cost(repeats: int) -> None:
    """On two hosts, BatchNorm's statistics also cross the network at each step."""
    for hosts in (1, 2):
        with Lab() as lab:
            networks.lan(lab, hosts)
            command = f"trainwire run {FLAGS} --nproc-per-node {WORKERS // hosts} {JOB} cost {20 * repeats}"
            started = lab.start_each(command, **ENV)
            output_of(*started)
            output = started[0].output
        for has_batch_norm in (False, True):
            ours, plain = (figures_in(output, f"{way}-{has_batch_norm}") for way in ("WITH", "WITHOUT"))
            print(f"A step on {hosts} host(s), {'with' if has_batch_norm else 'without'} BatchNorm, ms")
            print_row("Progress", ours, f"it holds {figures_in(output, f'HELD-{has_batch_norm}')[0]:.0f} kB")
            print_row("a plain loop", plain, f"Progress is {paired_ratio(ours, plain)} of it")
            print_row("the difference", [one - other for one, other in zip(ours, plain, strict=True)], "")


def hand_over(repeats: int, links_mbit: Sequence[int] = (1000, 5000)) -> None:
    def once(mbit: int) -> Figures:
        with Lab() as lab:
            networks.lan(lab, mbit=mbit)
            command = f"trainwire run {FLAGS} --max-restarts 1 {JOB} hand-over"
            output = output_of(*lab.start_each(command, **ENV))
        whole = re.search(r"the fault cost ([\d.]+) s", output)
        assert whole, output
        return {"share of the link's rate": figures_in(output, "MBIT")[0] / mbit, "the whole fault, s": float(whole[1])}

    for mbit in links_mbit:
        title = f"1 GB goes to a restarted rank's host at {mbit} Mbit/s"
        compare(title, {"trainwire": functools.partial(once, mbit)}, repeats)


def _under_faults(command: str) -> Figures:
    with Lab() as lab:
        (host,) = networks.lan(lab, 1)
        host.start(command, **ONE_THREAD)
        eventually(lambda: all(len(_steps(host, rank)) > 20 for rank in range(WORKERS)))
        began = time.time()
        for kill in range(KILLS):
            time.sleep(max(0.0, began + 1 + kill * KILL_EVERY_S - time.time()))
            host.sh(f"kill -9 {_steps(host, kill % WORKERS)[-1][0]:.0f}")
        time.sleep(began + KILLS * KILL_EVERY_S - time.time())
        ended = time.time()
        by_rank = [_counted(_steps(host, rank), began, ended) for rank in range(WORKERS)]
    seconds = [one for own in by_rank for one in own]
    longest = LONGEST_STEP * statistics.median(seconds)
    return {
        "goodput": sum(min(one, longest) for one in seconds) / WORKERS / (ended - began),
        "batches that counted, a second": len(seconds) / (ended - began),
    }


def _steps(host: Host, rank: int) -> list[list[float]]:
    """Each as its process, its number, its start and its end."""
    file = Path(host.folder, f"steps{rank}")
    return [list(map(float, line.split())) for line in file.read_text().splitlines()] if file.exists() else []


def _counted(steps: list[list[float]], began: float, ended: float) -> list[float]:
    """How long each took. Of a step that was made twice, the last counts."""
    last = {number: (start, end) for _, number, start, end in steps}
    return [end - start for start, end in last.values() if began <= start and end <= ended]
