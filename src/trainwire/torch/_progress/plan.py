"""Chooses, from what the hosts hold, what each rank goes on from. Every rank comes to the same answer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from trainwire.torch._progress.records import Label


class Plan(NamedTuple):
    state: Label
    goes_back: bool = False  # to the state's earlier mark
    own: Label | None = None  # where these are None, the rank that left the state stands in
    forward: Label | None = None


def choose(held: Collection[Label], rank: int, world_size: int, can_go_back: bool) -> Plan | None:
    whole = [label for label in held if label.kind == "whole"]
    if whole:
        return _from_survivor(max(whole, key=_newness), held, rank, world_size, can_go_back)
    snapshots: dict[tuple[int, int], dict[int, Label]] = defaultdict(dict)
    for label in held:
        if label.kind == "snapshot" and label.world_size == world_size:
            snapshots[label.step, label.attempt][label.rank] = label  # two attempts need not agree on a step's bits
    complete = [when for when, by_rank in snapshots.items() if len(by_rank) == world_size]
    return Plan(snapshots[max(complete)][rank]) if complete else None


def by_rank(held: Collection[Label], kind: str, step: int, world_size: int) -> dict[int, Label]:
    found = [label for label in held if (label.kind, label.step, label.world_size) == (kind, step, world_size)]
    return {label.rank: label for label in sorted(found, key=_newness)}


def _from_survivor(state: Label, held: Collection[Label], rank: int, world_size: int, can_go_back: bool) -> Plan:
    """A rank may have died before it finished a step that the others did. If it has objects of its own, all go back."""
    size = state.world_size
    now, before = by_rank(held, "own", state.step, size), by_rank(held, "own", state.earlier_step, size)
    differ = any(len({label.checksum for label in own.values()}) > 1 for own in (now, before))
    goes_back = can_go_back and world_size == size and len(now) < size and len(before) == size and differ
    step = state.earlier_step if goes_back else state.step
    own, forward = before if goes_back else now, by_rank(held, "forward", step, size)
    return Plan(state, goes_back, own.get(rank), forward.get(rank))


def _newness(label: Label) -> tuple[int, ...]:
    return label.updates, label.step, label.attempt, -label.rank, label.slot, label.checksum
