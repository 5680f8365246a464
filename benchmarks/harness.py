"""Runs rivals in turns, and prints medians, spread and ratios."""

import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tests.lab.hosts import Started

Figures = Mapping[str, float | Sequence[float]]  # by measure

HERE = Path(__file__).parent
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"}


def compare(title: str, ways: Mapping[str, Callable[[], Figures]], repeats: int) -> None:
    """The first way is trainwire's."""
    samples: dict[str, dict[str, list[float]]] = {}
    for way in in_turns(ways, repeats):
        for measure, value in ways[way]().items():
            values = value if isinstance(value, Sequence) else [value]
            samples.setdefault(measure, {}).setdefault(way, []).extend(values)
    print(title)
    for measure, by_way in samples.items():
        ours = next(iter(by_way.values()))
        print(f"  {measure}")
        for index, (way, runs) in enumerate(by_way.items()):
            print_row(way, runs, f"trainwire is {paired_ratio(ours, runs)} of it" if index else "")


def in_turns(ways: Iterable[str], repeats: int) -> Iterator[str]:
    """The order alternates, so that neither side always follows the other."""
    for turn in range(repeats):
        yield from list(ways)[:: -1 if turn % 2 else 1]


def paired_ratio(runs: Sequence[float], baseline: Sequence[float]) -> str:
    """The median of the turns' ratios, since the machine's own speed drifts, with its 95% interval by the sign test.

    Fewer than six turns have no such interval, and give their range.
    """
    ratios = sorted(ours / theirs for ours, theirs in zip(runs, baseline, strict=True))
    count = len(ratios)
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    outside = max(0, sum(tail <= 0.025 for tail in tails) - 1)
    return f"{statistics.median(ratios):.3g} ({ratios[outside]:.3g}-{ratios[-1 - outside]:.3g})"


def print_row(way: str, runs: Sequence[float], remark: str) -> None:
    spread = f"({min(runs):.4g}-{max(runs):.4g}, n={len(runs)})"
    print(f"    {way:28} {statistics.median(runs):9.4g} {spread}   {remark}".rstrip(), flush=True)


def output_of(*started: Started) -> str:
    results = [one.wait(600) for one in started]
    assert all(result.code == 0 for result in results), "\n".join(result.output[-3000:] for result in results)
    return "\n".join(result.output for result in results)


def figures_in(output: str, label: str) -> list[float]:
    return [float(word) for line in re.findall(rf"{label} ([\d. e-]+)", output) for word in line.split()]
