"""What watching costs a job whose two workers fill this machine's CPUs, and how near the estimate for one host is."""

import statistics
from collections.abc import Sequence

from benchmarks.harness import HERE, ONE_THREAD, figures_in, output_of
from tests.lab import Lab, networks
from tests.support import FLAGS, JOBS, events_of

_SECONDS_PER_REPEAT = 20
_OPTIONS = "--name job --storage-path ."
_STARTS = {"exec": f"exec {_OPTIONS} -- torchrun", "run": f"run {_OPTIONS}"}


def cost(repeats: int, ways: Sequence[str] = ("exec", "run")) -> None:
    job = f"--standalone --nproc-per-node 2 {HERE / 'watch_cost_job.py'} {_SECONDS_PER_REPEAT * repeats} job"
    print("Steps per second while watched, against unwatched, in alternating blocks of one job")
    for way in ways:
        with Lab() as lab:
            (host,) = networks.lan(lab, 1)
            output = output_of(host.start(f"trainwire {_STARTS[way]} {job}", **ONE_THREAD))
        print(f"  {way:5} {_ratio_of_blocks(output)}")
        print(f"        CPU time of watching: {figures_in(output, 'CPU_SHARE')[0]:.2%} of a CPU for each worker")


def wrong_cost(repeats: int) -> None:
    print("Steps per second with the checks for wrong training, against without, in alternating blocks of one job")
    for model in ("dense", "transformer"):
        job = f"--workers 2 {HERE / 'wrong_cost_job.py'} {_SECONDS_PER_REPEAT * repeats} {model}"
        with Lab() as lab:
            (host,) = networks.lan(lab, 1)
            output = output_of(host.start(f"trainwire {_STARTS['run']} {job}", **ONE_THREAD))
        print(f"  {model}, {figures_in(output, 'STEP_S')[0] * 1000:.0f} ms a step: {_ratio_of_blocks(output)}")
        print(f"    CPU time inside the checks: {figures_in(output, 'CPU_SHARE')[0]:.2%} of a step")


def _ratio_of_blocks(output: str) -> str:
    blocks = figures_in(output, "BLOCKS")
    rounds = [blocks[start : start + 4] for start in range(0, len(blocks), 4)]  # on, off, off, on
    losses = [first + last - second - third for first, second, third, last in rounds]
    watched_s = statistics.fmean(first + last for first, _, _, last in rounds)
    ratio = 1 - statistics.fmean(losses) / watched_s
    margin = 1.96 * statistics.stdev(losses) / len(losses) ** 0.5 / watched_s
    return f"{ratio:.4f} (95% interval {ratio - margin:.4f}-{ratio + margin:.4f}, {len(rounds)} rounds)"


def one_host_estimate(repeats: int) -> None:
    job = f"--nproc-per-node 2 {JOBS / 'slow_job.py'} nothing"
    print("One host's speed against that of two hosts on a 100 Mbit/s link, with two workers a host")
    for way, start in _STARTS.items():
        for _ in range(repeats):
            with Lab() as lab:
                first, _ = networks.lan(lab, mbit=100)
                both = output_of(*lab.start_each(f"trainwire {start} {FLAGS} {job} 22"))
                estimate = events_of(first.folder / "job", "steps")[-1]["one_host_speed"]
                alone = output_of(first.start(f"trainwire {start.replace(_OPTIONS, '')} --standalone {job} 8"))
            real = figures_in(alone, "SAMPLES_PER_S")[0] / figures_in(both, "SAMPLES_PER_S")[0]
            print(f"  {way:5} estimated {estimate:.2f}, real {real:.2f}, off by {estimate / real - 1:+.0%}", flush=True)
