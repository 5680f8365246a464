"""Compares the ways that two ranks took through the user's code."""

from __future__ import annotations

import os
from typing import NamedTuple

from trainwire._diagnosis.stuck.lineup import Position


class Scope(NamedTuple):
    kind: str  # one of a `Block`, or "line"
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def rank_branch(one: Position, other: Position) -> Scope | None:
    """The first test of the rank that only one of the two has passed."""
    _, own, others = _parted(one, other)
    return next((scope for scope in (*own, *others) if scope.kind == "rank"), None)


def loop_left(stayer: Position, leaver: Position) -> Scope | None:
    """The loop that `stayer` is still in, if `leaver` is past it and no test of the rank accounts for that."""
    shared, own, _ = _parted(stayer, leaver)
    if rank_branch(stayer, leaver) and not (stayer.is_training and leaver.seen.state == "returned"):
        return None
    # A model's loop over its layers, or any loop inside one step, has nothing to do with the data.
    loops = [scope for scope in own if scope.kind in ("batches", "loop") and scope.function != "forward"]
    if over_batches := [scope for scope in loops if scope.kind == "batches"]:
        return over_batches[-1]
    if not loops or any(scope.kind == "batches" for scope in shared):
        return None
    may_be_skipped = any(scope.kind == "branch" for scope in own[own.index(loops[-1]) :]) and not stayer.is_training
    return None if may_be_skipped else loops[-1]


def _parted(one: Position, other: Position) -> tuple[list[Scope], list[Scope], list[Scope]]:
    """The scopes that both are in, and then those of each alone."""
    own, others = _scopes(one), _scopes(other)
    shared = 0
    while shared < min(len(own), len(others)) and own[shared] == others[shared]:
        shared += 1
    return own[:shared], own[shared:], others[shared:]


def _scopes(position: Position) -> list[Scope]:
    """Outermost first. Files go by their last name, since hosts may keep the code in different folders."""
    scopes = []
    for frame in position.frames:
        if frame.is_users:
            blocks = [*position.records.blocks.get(f"{frame.file}:{frame.line}", ()), ("line", frame.line)]
            scopes += [Scope(kind, os.path.basename(frame.file), line, frame.function) for kind, line in blocks]
    return scopes
