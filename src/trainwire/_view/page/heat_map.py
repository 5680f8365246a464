"""Lays out who reaches whom, shaded by one measure. On a large cluster a cell is the worst link between two groups."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainwire._net.explain.causes import OUTCOME_WORDS
from trainwire._net.report import Link

_MAX_SIDE = 50
_SHADES = 5
# Shades span at least this ratio, so that noise on an even network does not look like a fault.
_LEAST_CONTRAST = 8.0


@dataclass(frozen=True)
class Measure:
    title: str
    of: Callable[[Link], float | None]
    spell: Callable[[float], str]
    more_is_worse: bool


@dataclass(frozen=True)
class Cell:
    style: str
    text: str
    link: Link


@dataclass(frozen=True)
class HeatMap:
    title: str
    hosts_per_cell: int
    side: int
    cells: dict[tuple[int, int], Cell]  # by row and column
    legend: list[tuple[str, str]]  # styles and their meanings


def heat_map(links: Sequence[Link], hosts: int, measure: Measure) -> HeatMap:
    def badness(link: Link) -> float:
        if not link.ok:
            return math.inf
        value = measure.of(link) or 0
        return (1 if measure.more_is_worse else -1) * math.log(value) if 0 < value < math.inf else -math.inf

    group = math.ceil(hosts / _MAX_SIDE)
    worst = {(link.source // group, link.target // group): link for link in sorted(links, key=badness)}
    known = [level for link in worst.values() if math.isfinite(level := badness(link))] or [0.0]
    best = min(known)
    step = max(max(known) - best, math.log(_LEAST_CONTRAST)) / _SHADES

    cells: dict[tuple[int, int], Cell] = {}
    values: dict[str, list[float]] = defaultdict(list)
    for place, link in worst.items():
        if math.isfinite(level := badness(link)):
            style, value = f"shade{min(int((level - best) / step), _SHADES - 1)}", measure.of(link) or 0
            cells[place] = Cell(style, measure.spell(value), link)
            values[style].append(value)
        else:
            cells[place] = Cell("untimed" if link.ok else "broken", OUTCOME_WORDS[link.outcome], link)

    legend = [
        (style, " to ".join(dict.fromkeys(map(measure.spell, (min(some), max(some))))))
        for style, some in sorted(values.items())
    ]
    used = {cell.style for cell in cells.values()}
    legend += [entry for entry in (("untimed", "not timed"), ("broken", "does not connect")) if entry[0] in used]
    return HeatMap(measure.title, group, math.ceil(hosts / group), cells, legend)
