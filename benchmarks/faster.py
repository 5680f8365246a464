"""Sums in shared memory, and the settings for slow links, beside plain DDP under torchrun."""

from collections.abc import Mapping, Sequence

from benchmarks.harness import HERE, in_turns, paired_ratio, print_row
from benchmarks.step_rates import Jobs, print_rates
from tests.lab import Lab, networks
from tests.support import FLAGS

JOB = HERE / "faster_job.py"
NETWORKS = ("dense", "convolutional", "transformer")
PLAIN, LIMIT, EXACT = "torchrun", "with no communication", "trainwire"
SYNC_EVERY = 20  # the job tests its model just as often, so it tests one that all hosts hold
SETTINGS = ("--compress fp16", "--compress powersgd", f"--sync-every {SYNC_EVERY}")
GOAL = 0.87
FINAL_STEPS = 460  # about four epochs


def one_host(repeats: int, sizes: Sequence[int] = (2, 8)) -> None:
    for workers in sizes:
        with Lab() as lab:
            networks.lan(lab, 1)
            ways = {
                PLAIN: (lab, f"torchrun --nproc-per-node {workers} {JOB}"),
                EXACT: (lab, f"trainwire run --workers {workers} {JOB}"),
            }
            with Jobs(ways) as jobs:
                _compare_steps(
                    f"1 host of {workers}", jobs, dict.fromkeys([PLAIN, EXACT, LIMIT], 40 // workers), 4 * repeats
                )


def two_hosts(repeats: int, mbit: int = 200, settings: Sequence[str] = SETTINGS) -> None:
    with Lab() as lab, _on_two_hosts(lab, mbit, settings) as jobs:
        # A turn of --sync-every holds one outer step.
        steps = {way: SYNC_EVERY if "--sync" in way else 4 for way in (PLAIN, EXACT, *settings, LIMIT)}
        _compare_steps(f"2 hosts of 4 at {mbit} Mbit/s", jobs, steps, 2 * repeats)


def time_to_accuracy(repeats: int, settings: Sequence[str] = SETTINGS[1:]) -> None:
    """Each repeat has its own seed."""
    runs: dict[str, list[list[float]]] = {way: [] for way in (PLAIN, *settings)}
    with Lab() as lab, _on_two_hosts(lab, 100, settings, with_exact=False) as jobs:
        for way in in_turns(runs, repeats):
            runs[way].append(_learn(jobs, way, len(runs[way]), 2000, GOAL))
            assert runs[way][-1][2] >= GOAL, f"{way} did not get there"
    print(f"Fashion-MNIST to {GOAL:.0%} on 2 hosts of 4 at 100 Mbit/s")
    for index, measure in enumerate(["seconds", "steps"]):
        print(f"  {measure}")
        figures = {way: [run[index] for run in runs[way]] for way in runs}
        for way, own in figures.items():
            print_row(way, own, "" if way == PLAIN else f"ratio {paired_ratio(own, figures[PLAIN])}")


def final_accuracy(repeats: int) -> None:
    """The link's speed does not change it, so the link is left fast."""
    accuracies: dict[str, list[float]] = {way: [] for way in (PLAIN, EXACT, *SETTINGS)}
    with Lab() as lab, _on_two_hosts(lab, 0, SETTINGS) as jobs:
        for way in in_turns(accuracies, repeats):
            accuracies[way].append(100 * _learn(jobs, way, len(accuracies[way]), FINAL_STEPS, 1)[2])
    print(f"Fashion-MNIST on 2 hosts of 4, test accuracy after {FINAL_STEPS} steps, %")
    for way, own in accuracies.items():
        print_row(way, own, "")


def _learn(jobs: Jobs, way: str, seed: int, most_steps: int, goal: float) -> list[float]:
    seconds, steps, accuracy = jobs.take_turn(way, f"learn {seed} {most_steps} {goal}")
    print(f"{way}, seed {seed}: {accuracy:.2%} after {steps:.0f} steps and {seconds:.1f} s", flush=True)
    return [seconds, steps, accuracy]


def _on_two_hosts(lab: Lab, mbit: int, settings: Sequence[str], with_exact: bool = True) -> Jobs:
    networks.lan(lab, mbit=mbit)
    launchers = {PLAIN: "torchrun", **({EXACT: "trainwire run"} if with_exact else {})}
    launchers |= {setting: f"trainwire run {setting}" for setting in settings}
    return Jobs(
        {
            way: (lab, f"{launcher} {FLAGS} --master-port {29500 + 10 * number} --nproc-per-node 4 {JOB}")
            for number, (way, launcher) in enumerate(launchers.items())
        }
    )


def _compare_steps(title: str, jobs: Jobs, steps: Mapping[str, int], turns: int) -> None:
    for network in NETWORKS:
        rates: dict[str, list[float]] = {way: [] for way in steps}
        for way in in_turns(steps, turns):
            job, kind = (PLAIN, "limit") if way == LIMIT else (way, "time")
            rates[way] += jobs.take_turn(job, f"{kind} {network} {steps[way]}")
        print_rates(f"{title}, {network}", rates)
