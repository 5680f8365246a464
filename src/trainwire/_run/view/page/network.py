"""Arranges a network report for the page."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainwire._net.explain.causes import OUTCOME_WORDS, observation
from trainwire._net.explain.examination import predict
from trainwire._net.explain.verdict import NetworkVerdict
from trainwire._net.explain.words import Names, speed
from trainwire._net.report import Link, Report

_LISTED = 6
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
    """Who reaches whom, shaded by one measure. On a large cluster a cell is the worst link between two groups."""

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


def _milliseconds(value: float) -> str:
    return f"{value:.{3 if value < 0.1 else 2 if value < 10 else 0}f} ms"


_ROUND_TRIP = Measure("Round trip", lambda link: link.rtt_ms, _milliseconds, more_is_worse=True)
_SPEED = Measure("Speed", lambda link: link.mbit, speed, more_is_worse=False)


@dataclass(frozen=True)
class Interface:
    """All the dials to the interfaces of one name."""

    name: str
    tried: int
    working: int
    round_trip: str
    speed: str


@dataclass(frozen=True)
class Network:
    verdict: NetworkVerdict
    names: Names
    state: str
    maps: list[HeatMap]
    chosen: set[tuple[int, str]]  # hosts and their addresses
    interfaces: list[Interface]
    broken: list[tuple[int, int]]  # the hosts with most failed dials, and how many
    slowest: list[str]
    predictions: dict[str, str]


def describe_network(verdict: NetworkVerdict) -> Network:
    report, choice, names = verdict.report, verdict.choice, Names(verdict.report.hosts)
    state = "interrupted" if choice and choice.one_way else "finished"
    if not verdict.can_train:
        state = "failed"
    picks = verdict.diagnosis.picks or (choice.meshes[-1].picks if choice else ())
    links = [link for pick in picks for link in pick.links]
    measures = [_ROUND_TRIP, _SPEED] if any(link.mbit for link in links) else [_ROUND_TRIP]
    failures = Counter(end for link in links if not link.ok for end in (link.source, link.target))
    timed = sorted(((link.rtt_ms, link) for link in links if link.ok and link.rtt_ms), key=lambda pair: -pair[0])
    return Network(
        verdict,
        names,
        state,
        maps=[heat_map(links, len(report.hosts), measure) for measure in measures if links],
        chosen={(pick.host, pick.address.ip) for pick in (choice.picks if choice else ())},
        interfaces=_interfaces(report),
        broken=failures.most_common(_LISTED),
        slowest=[f"{observation(link, names)}, {_milliseconds(rtt_ms)}" for rtt_ms, link in timed[:_LISTED]],
        predictions=predict(report, choice),
    )


def _interfaces(report: Report) -> list[Interface]:
    names = [{address.ip: address.interface for address in host.addresses} for host in report.hosts]
    by_name: dict[str, list[Link]] = defaultdict(list)
    for link in report.links:
        by_name[names[link.target][link.ip]].append(link)
    return [
        Interface(name, len(links), sum(link.ok for link in links), _median(links, _ROUND_TRIP), _median(links, _SPEED))
        for name, links in by_name.items()
    ]


def _median(links: Sequence[Link], measure: Measure) -> str:
    values = [value for link in links if link.ok and (value := measure.of(link))]
    return measure.spell(statistics.median(values)) if values else ""
