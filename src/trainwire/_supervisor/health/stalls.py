"""From where each rank stands to what is wrong: pure functions."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trainwire._net.explain.words import listing, ranks
from trainwire._protocol.events import Frame, Heartbeat

State = Literal["running", "waiting", "stopped", "holds-gil", "returned"]

_MAX_GROUPS = 6


@dataclass(frozen=True)
class RankStatus:
    rank: int
    host: str
    state: State
    heartbeat: Heartbeat  # its last
    reports: int = 0

    @property
    def place(self) -> str:
        """The user's innermost line."""
        frames = [frame for frame in self.heartbeat.frames if frame.is_users] or self.heartbeat.frames
        return f"{os.path.basename(frames[-1].file)}:{frames[-1].line}" if frames else ""


def summarise(statuses: Sequence[RankStatus]) -> str:
    """As in: ranks 0-2 wait in all_reduce at train.py:41; rank 3 on node2 is in data.py:17."""
    groups = _groups(statuses)
    odd = odd_ones(statuses)
    parts = [_sentence(group, with_hosts=group[0] in odd) for group in _shown(groups)]
    if len(groups) > len(parts):
        parts.append(f"{len(groups) - len(parts)} more groups are elsewhere")
    return "; ".join([*parts, *_out_of_step(statuses)])


def render_stacks(statuses: Sequence[RankStatus]) -> str:
    blocks = [
        "\n".join([f"{ranks(one.rank for one in group)}:", *map(_frame_line, group[0].heartbeat.frames)])
        for group in _shown(_groups(statuses))
        if group[0].heartbeat.frames
    ]
    return "\n".join([summarise(statuses), *blocks])


def odd_ones(statuses: Sequence[RankStatus]) -> list[RankStatus]:
    """Those that the rest most likely wait for."""
    for states in (("stopped", "holds-gil"), ("running",), ("returned",)):
        if 0 < len(found := [one for one in statuses if one.state in states]) < len(statuses):
            return found
    groups = _groups(statuses)
    return groups[-1] if len(groups) > 1 else []


def cannot_go_on(statuses: Sequence[RankStatus], seconds: float) -> bool:
    """True only if every rank that has not returned has waited that long for the others, with nothing in flight."""
    running = [one for one in statuses if one.state != "returned"]
    return bool(running) and all(one.state == "waiting" and one.heartbeat.blocked_s >= seconds for one in running)


def _groups(statuses: Sequence[RankStatus]) -> list[list[RankStatus]]:
    """Those who wait first, and larger ones before smaller. Of equals, one that has skipped ahead comes last."""
    groups = defaultdict(list)
    for one in statuses:
        lines = tuple((frame.file.rpartition("/")[2], frame.line) for frame in one.heartbeat.frames if frame.is_users)
        is_waiting = one.state == "waiting"
        key = (
            ()
            if one.state == "returned"
            else (lines, is_waiting and (one.heartbeat.waits_in, one.heartbeat.collectives))
        )
        groups[one.state, key].append(one)
    return sorted(groups.values(), key=lambda group: (group[0].state != "waiting", -len(group), group[0].reports))


def _shown(groups: Sequence[list[RankStatus]]) -> Sequence[list[RankStatus]]:
    return groups if len(groups) <= _MAX_GROUPS else [*groups[: _MAX_GROUPS // 2], *groups[-_MAX_GROUPS // 2 :]]


def _sentence(group: Sequence[RankStatus], with_hosts: bool) -> str:
    first, is_one = group[0], len(group) == 1
    who = ranks(one.rank for one in group)
    if with_hosts:
        who += f" on {listing(list(dict.fromkeys(one.host for one in group)))}"
    s, be, at = ("s" * is_one, "is" if is_one else "are", f" at {first.place}" * bool(first.place))
    what = {
        "waiting": f"wait{s} in {first.heartbeat.waits_in}{at}",
        "running": f"{be} in {first.place or 'start-up'}",
        "stopped": f"{be} stopped by a signal or a debugger{', last seen' * bool(at)}{at}",
        "holds-gil": f"hold{s} the GIL{at}",
        "returned": f"{'has' if is_one else 'have'} returned",
    }
    return f"{who} {what[first.state]}"


def _out_of_step(statuses: Sequence[RankStatus]) -> list[str]:
    groups = _groups(statuses)
    if len(groups) < 2 or any(one.state != "waiting" for one in statuses):
        return []
    is_tie = (len(groups[0]), groups[0][0].reports) == (len(groups[-1]), groups[-1][0].reports)
    return [
        f"so {'a rank' if is_tie else ranks(one.rank for one in groups[-1])} skipped a collective, or made one too many"
    ]


def _frame_line(frame: Frame) -> str:
    return f'  File "{frame.file}", line {frame.line}, in {frame.function}'
