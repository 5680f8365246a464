"""A verdict, and how it reads. The headline and the rows were observed; the cause and the fix are inferred."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trainwire._diagnosis.stuck.lineup import Lineup, RankPosition, sides
from trainwire._diagnosis.stuck.snapshot import RankState, users_frame
from trainwire._net.explain.words import listing, printable, ranks

Cause = Literal[
    "never-arrived",
    "different-collective",
    "different-shape",
    "different-dtype",
    "uneven-batches",
    "left-loop",
    "unused-parameters",
    "group-deadlock",
    "send-receive-deadlock",
    "data-loader",
    "stopped",
    "dead",
    "broken-link",
    "unknown",
]

_MAX_ROWS = 8
_DOING = {
    "stopped": "stopped",
    "holds-gil": "holds the GIL",
    "unreachable": "silent",
    "returned": "finished",
    "raised": "raised an error",
}


@dataclass(frozen=True)
class RuleMatch:
    """What a rule concludes. `shown` stand in the rows for those ranks' present positions."""

    cause: Cause
    culprits: Sequence[RankPosition]
    headline: str
    explanation: str
    fix: str
    is_certain: bool = False
    shown: Sequence[RankPosition] = ()


@dataclass(frozen=True)
class StallVerdict:
    cause: Cause
    ranks: tuple[int, ...]  # those to look at first
    host: str | None  # the first one's
    place: str
    is_certain: bool  # that the job cannot go on
    headline: str
    rows: tuple[tuple[str, ...], ...]  # ranks, what they do, the tensor, the line, hosts
    explanation: str
    fix: str


def to_verdict(lineup: Lineup, finding: RuleMatch) -> StallVerdict:
    snapshot, culprits = lineup.snapshot, sorted(finding.culprits, key=lambda one: one.rank)
    if snapshot.has_crashed:
        opening = "The job crashed"
    else:
        opening = f"{'Stuck' if finding.is_certain else 'No progress'} for {snapshot.seconds:.0f} s"
    explanation = finding.explanation
    if snapshot.link_fault == "" and finding.cause != "broken-link":
        explanation += " The network is fine."
    positions = {one.rank: one for one in (*lineup.positions, *finding.shown)}
    blamed = tuple(one.rank for one in culprits)
    return StallVerdict(
        finding.cause,
        blamed,
        culprits[0].seen.host if culprits else None,
        next((one.place for one in (*culprits, *lineup.waiting, *lineup.positions) if one.place), ""),
        finding.is_certain,
        f"{opening}: {finding.headline}.",
        _rows(sides(positions.values()), set(blamed)),
        explanation,
        finding.fix,
    )


def render(verdict: StallVerdict) -> str:
    widths = [max(map(len, column)) for column in zip(*verdict.rows, strict=True)]
    rows = [
        "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width) for row in verdict.rows
    ]
    lines = [verdict.headline, *(f"  {row.rstrip()}" for row in rows)]
    return printable("\n".join([*lines, f"Cause    {verdict.explanation}", f"Fix      {verdict.fix}"]))


def how_it_died(seen: RankState) -> str:
    code = seen.exit_code
    if seen.out_of_memory:
        return "killed for want of memory"
    if code < 0:
        with contextlib.suppress(ValueError):
            return f"killed by {signal.Signals(-code).name}"
    return f"exited with code {code}" if code > 0 else "died"


def _rows(found: list[list[RankPosition]], blamed: set[int]) -> tuple[tuple[str, ...], ...]:
    def is_blamed(side: list[RankPosition]) -> bool:
        return any(one.rank in blamed for one in side)

    others, culprits = [side for side in found if not is_blamed(side)], list(filter(is_blamed, found))
    culprits = culprits[: max(_MAX_ROWS // 2, _MAX_ROWS - len(others))]
    shown = [*others[: _MAX_ROWS - len(culprits)], *culprits]
    names_groups = len({side[0].collective for side in shown if side[0].collective}) > 1
    rows = [_row(side, is_blamed(side), names_groups) for side in shown]
    if left_out := sum(map(len, found)) - sum(map(len, shown)):
        rows.append((f"{left_out} more", "elsewhere", "", "", ""))
    return tuple(rows)


def _row(side: list[RankPosition], names_hosts: bool, names_group: bool) -> tuple[str, ...]:
    first, call = side[0], side[0].call
    doing = _doing(first)
    if first.collective and names_group:
        doing += f", {first.collective.title}"
    tensor = f"{call.dtype}[{', '.join(map(str, call.shape))}]" if call and call.dtype else ""
    frame = users_frame(first.frames)
    hosts = f"on {listing(list(dict.fromkeys(one.seen.host for one in side)))}" if names_hosts else ""
    return ranks(one.rank for one in side), doing, tensor, f"{first.place} in {frame.function}" if frame else "", hosts


def _doing(position: RankPosition) -> str:
    call, seen = position.call, position.seen
    if call and call.peer is not None:
        tag = f", tag {call.tag}" if call.tag else ""
        return f"{call.op} {'to' if call.op == 'send' else 'from'} rank {call.peer}{tag}"
    if position.waits:
        return f"{position.op} ({call.caller})" if call and call.caller else position.op
    if seen.state == "dead":
        return how_it_died(seen)
    if seen.state == "running" and not seen.frames:
        return "not seen"
    return _DOING.get(seen.state) or ("loading data" if seen.loading_s else "running")
