"""Says where each rank stands, with its stack: pure functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from trainwire._diagnosis.stuck.snapshot import RankState, place_of
from trainwire._net.explain.words import listing, ranks
from trainwire._protocol.records import Frame

_MAX_GROUPS = 6


def render_stacks(states: Sequence[RankState], blamed: Collection[int]) -> str:
    """It begins as in: ranks 0-2 wait in all_reduce at train.py:41; rank 3 on node2 is in data.py:17."""
    groups = _groups(states)
    shown = groups if len(groups) <= _MAX_GROUPS else [*groups[: _MAX_GROUPS // 2], *groups[-_MAX_GROUPS // 2 :]]
    sentences = [_sentence(group, states, with_hosts=group[0] in blamed) for group in shown]
    if len(groups) > len(shown):
        sentences.append(f"{len(groups) - len(shown)} more groups are elsewhere")
    stacks = [
        "\n".join([f"{ranks(group)}:", *map(_frame_line, states[group[0]].frames)])
        for group in shown
        if states[group[0]].frames
    ]
    return "\n".join(["; ".join(sentences), *stacks])


def _groups(states: Sequence[RankState]) -> list[list[int]]:
    """Those who wait first, and larger ones before smaller."""
    groups = defaultdict(list)
    for rank, one in enumerate(states):
        lines = tuple((frame.file.rpartition("/")[2], frame.line) for frame in one.frames if frame.is_users)
        groups[one.state, lines, one.waits_in].append(rank)
    return sorted(groups.values(), key=lambda group: (states[group[0]].state != "waiting", -len(group)))


def _sentence(group: Sequence[int], states: Sequence[RankState], with_hosts: bool) -> str:
    first, who = states[group[0]], ranks(group)
    if with_hosts:
        who += f" on {listing(list(dict.fromkeys(states[rank].host for rank in group)))}"
    s, be, have = ("s", "is", "has") if len(group) == 1 else ("", "are", "have")
    place = place_of(first.frames)
    at, last_seen = (f" at {place}", f", last seen at {place}") if place else ("", "")
    what = {
        "waiting": f"wait{s} in {first.waits_in}{at}",
        "running": f"{be} in {place or 'start-up'}",
        "stopped": f"{be} stopped by a signal or a debugger{last_seen}",
        "holds-gil": f"hold{s} the GIL{at}",
        "unreachable": f"{be} silent{last_seen}",
        "returned": f"{have} returned",
        "raised": f"{have} raised an error{at}",
        "dead": f"{have} died{last_seen}",
    }
    return f"{who} {what[first.state]}"


def _frame_line(frame: Frame) -> str:
    return f'  File "{frame.file}", line {frame.line}, in {frame.function}'
