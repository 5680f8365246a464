"""What is kept of a job, as plain values. Importing it does not import torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# finished: the loop ran out. left: by `break` or `return`. failed: by an exception, or nobody can tell how.
LoopExit = Literal["finished", "left", "failed"]


class LoopPosition(NamedTuple):
    """Just before a step."""

    step: int = 0  # how many came before it, in all loops
    loop: int = 0  # which of the script's outermost loops
    epoch: int = 0
    part: int = 0  # which of the epoch's loops
    item: int = 0  # which batch or step of that loop
    samples: int = 0  # how many all ranks together have taken in this pass
    samples_after: int = 0  # the same, with this step's
    is_resized: bool = False  # the number of workers or the batch size has changed in this pass
    batch_size: int = 0  # of one rank. Here and below, 0 is unknown.
    dataset_size: int = 0
    is_over: bool = False  # the pass has no more batches

    @property
    def inner_loop(self) -> tuple[int, int, int]:
        return self.loop, self.epoch, self.part


class Bookmark(NamedTuple):
    """A place from which a rank can go on, since no gradients are pending, with the small state as it was there."""

    position: LoopPosition
    time: float
    updates: int  # calls of an optimizer's step() so far
    settings: dict[str, Any]  # by object: learning rates, schedulers and scalers, which all ranks have alike
    own: bytes  # the script's other small objects, frozen. They may differ by rank.
    buffers: bytes
    data: bytes  # the loader's state, frozen


class LastUpdate(NamedTuple):
    """How far the weights have gone, which may be past the mark."""

    position: LoopPosition  # of the step that made the last update
    updates: int
    changed: tuple[str, ...]  # the other large objects that have changed since the mark


class Origin(NamedTuple):
    """Where a `Progress` was made, as checksums."""

    script: int  # of the command's arguments, and the source of the callers
    call_site: int  # of the callers' lines


class TrainingState(NamedTuple):
    world_size: int
    large: dict[str, Any]  # by object
    mark: Bookmark
    earlier_mark: Bookmark | None
    updated: LastUpdate
    seeds: list[tuple[int, ...]]  # by rank
    gradient_orders: list[list[int]]  # by DDP model
    saves: int  # checkpoints so far
    saved_at: float  # when the last was begun, or else the training
    run_id: str = ""  # of the command or the call of fit() that made it
    given: dict[str, str] | None = None  # see `ValueChanges`; format 1 lacks it
    edits: dict[str, tuple[str, str]] | None = None
    origin: Origin | None = None
    ending: LoopExit | None = None  # only in the final checkpoint

    @property
    def is_past_mark(self) -> bool:
        return self.updated.updates > self.mark.updates or bool(self.updated.changed)

    @property
    def steps_done(self) -> int:
        return self.updated.position.step + 1 if self.is_past_mark else self.mark.position.step


@dataclass
class RunHistory:
    """The fields of a `TrainingState` that come neither from the objects nor from the step."""

    world_size: int
    run_id: str
    origin: Origin
    saves: int
    saved_at: float
    given: dict[str, str]
    edits: dict[str, tuple[str, str]]
    seeds: list[tuple[int, ...]] = field(default_factory=list)
