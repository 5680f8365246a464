"""What is kept of a job."""

from __future__ import annotations

from typing import Any, NamedTuple

from trainwire.torch._progress.position import Position


class Mark(NamedTuple):
    """A place from which a rank can go on, since no gradients are pending, with the small state as it was there."""

    position: Position
    time: float
    updates: int  # calls of an optimizer's step() so far
    settings: dict[str, Any]  # by object: learning rates, schedulers and scalers, which all ranks have alike
    own: bytes  # the script's other small objects, frozen. They may differ by rank.
    buffers: bytes
    data: bytes  # the loader's state, frozen


class Updated(NamedTuple):
    """How far the weights have gone, which may be past the mark."""

    position: Position  # of the step that made the last update
    updates: int
    changed: tuple[str, ...]  # the other large objects that have changed since the mark


class State(NamedTuple):
    world_size: int
    large: dict[str, Any]  # by object
    mark: Mark
    earlier_mark: Mark | None
    updated: Updated
    seeds: list[tuple[int, ...]]  # by rank
    gradient_orders: list[list[int]]  # by DDP model
    saves: int  # checkpoints so far
    saved_at: float  # when the last was begun, or else the training
    run_id: str = ""  # of the command or the call of fit() that made it
    given: dict[str, str] | None = None  # see `Changes`; format 1 lacks it
    edits: dict[str, tuple[str, str]] | None = None

    @property
    def is_past_mark(self) -> bool:
        return self.updated.updates > self.mark.updates or bool(self.updated.changed)

    @property
    def steps_done(self) -> int:
        return self.updated.position.step + 1 if self.is_past_mark else self.mark.position.step
