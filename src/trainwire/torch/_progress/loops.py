"""The public class. Importing it does not import torch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from trainwire._config import check_count
from trainwire.torch._progress.position import Position

Batch = TypeVar("Batch")

SAVE_EVERY = "10min"
SNAPSHOT_EVERY = 20


class Progress:
    """Loops that go on after a restart at the step that failed, with no checkpoint code.

    Make it on every rank, just before training, once the process group and all the objects are ready. It loads their
    state if there is one to go on from: a surviving rank's, a snapshot, or a checkpoint.

    ```py
    progress = trainwire.torch.Progress(model=model, optimizer=optimizer, scheduler=scheduler)
    for epoch in progress.epochs(10):
        for x, y in progress.batches(loader):
            ...
    ```

    It seeds the random generators of PyTorch, NumPy and Python before each step, from the script's own seeds.

    Args:
        save_every: How often to write a checkpoint in the background: a number of steps, a duration such as `"30s"`,
            `"10min"`, `"2h"` or a `timedelta`, or None for only at a pre-emption.
        snapshot_every: The steps between two snapshots in memory, where no other rank has a copy of the state, as with
            FSDP2 or one worker.
        directory: Where checkpoints go instead of the run directory. Every host must see it, and it serves one
            `Progress`. Under torchrun or plain `python`, none are written without it.
        **objects: What to keep, under any names: anything with `state_dict()` and `load_state_dict()`, and random
            generators of your own. None is left out.
    """

    def __init__(
        self,
        *,
        save_every: int | str | timedelta | None = SAVE_EVERY,
        snapshot_every: int = SNAPSHOT_EVERY,
        directory: str | os.PathLike[str] | None = None,
        **objects: Any,
    ) -> None:
        from trainwire.torch._progress.objects import Objects
        from trainwire.torch._progress.recovery import Recovery, check_options

        options, kept = check_options(save_every, snapshot_every, directory), Objects(objects)
        self._recovery = Recovery(options, kept.meshes)
        self._recovery.attach(kept)
        self._target = self._recovery.mark.position if self._recovery.mark else None  # until the loops are there
        self._position = self._target or Position()
        self._step = self._position.step
        self._is_in_step = False
        self._loops = 0
        self._in_epoch: tuple[int, int] | None = None  # the loop and the epoch
        self._parts = 0

    @property
    def step(self) -> int:
        """How many steps are done, in all loops and attempts. Inside a step, that is its number, counted from 0."""
        return self._step

    @property
    def epoch(self) -> int:
        """The number of the current epoch, counted from 0."""
        return self._in_epoch[1] if self._in_epoch else self._position.epoch

    @property
    def batch(self) -> int:
        """The number of the current batch in its epoch. Use it instead of `enumerate`, which restarts at 0."""
        return self._position.item

    def epochs(self, count: int) -> Iterator[int]:
        """Yields the numbers from 0 to `count - 1`, but for epochs that are done. Use `batches` or `steps` inside."""
        count, loop, end = check_count("Progress.epochs({!r})", count, 0), self._loops, None
        self._loops += 1
        if self._target and loop < self._target.loop:
            return
        try:
            for epoch in range(self._target.epoch if self._target and loop == self._target.loop else 0, count):
                self._in_epoch, self._parts = (loop, epoch), 0
                self._seed_between_loops(loop, epoch, 0)
                yield epoch
            self._end_step()
            end = Position(self._step, loop, count, part=-1)  # before the top of the next epoch
        finally:
            self._in_epoch = None
            self._recovery.end_training(end)
        self._seed_between_loops(loop, count, 0)

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the loader's batches, but for those that are done. Each is a step.

        A `DataLoader` skips without loading, and a `StatefulDataLoader` goes on from its own state. Any other iterable
        is read up to the place. It calls the sampler's `set_epoch`, unless your script does.
        """
        from trainwire.torch._progress.passes import Pass

        start, is_done = self._enter_loop()
        if not is_done:
            one_pass = Pass(loader, start, self._recovery)
            try:
                for position, batch in one_pass:
                    self._begin_step(position)
                    if state := one_pass.state():
                        self._recovery.note_data(state)
                    yield batch
                    self._end_step()
            finally:
                self._leave_loop(start, None)
        self._seed_between_loops(start.loop, start.epoch, start.part + 1)

    def steps(self, count: int) -> Iterator[int]:
        """Yields the numbers from 0 to `count - 1`, but for the steps that are done. It is for loops with no loader."""
        from trainwire.torch._progress.seeds import STEP

        count, end = check_count("Progress.steps({!r})", count, 0), None
        start, is_done = self._enter_loop()
        if not is_done:
            try:
                for item in range(start.item, count):
                    position = Position(self._step, start.loop, start.epoch, start.part, item)
                    self._recovery.seeds.reseed(STEP, position.step)
                    self._begin_step(position)
                    yield item
                    self._end_step()
                end = Position(self._step, start.loop, item=max(count, start.item))
            finally:
                self._leave_loop(start, end)
        self._seed_between_loops(start.loop, start.epoch, start.part + 1)

    def _enter_loop(self) -> tuple[Position, bool]:
        """Where it starts, and whether an earlier attempt finished it."""
        self._end_step()  # the script may have left a loop whose generator it still holds
        if self._in_epoch:
            start, self._parts = Position(self._step, *self._in_epoch, self._parts), self._parts + 1
        else:
            start, self._loops = Position(self._step, self._loops), self._loops + 1
        if not (target := self._target):
            return start, False
        if start.inner_loop < target.inner_loop:
            return start, True
        self._target = None
        if start.inner_loop > target.inner_loop:
            return start, False
        self._recovery.load_small_state()
        return target, False

    def _begin_step(self, position: Position) -> None:
        self._position, self._is_in_step = position, True
        self._recovery.begin_step(position)

    def _end_step(self) -> None:
        if self._is_in_step:
            self._step, self._is_in_step = self._position.step + 1, False
            self._recovery.end_step(self._position.step)

    def _leave_loop(self, start: Position, end: Position | None) -> None:
        if self._position.inner_loop > start.inner_loop:  # its generator is collected only now
            return
        self._end_step()
        self._recovery.end_loop()
        if not self._in_epoch:
            self._recovery.end_training(end)

    def _seed_between_loops(self, loop: int, epoch: int, part: int) -> None:
        from trainwire.torch._progress.seeds import BETWEEN_LOOPS

        self._recovery.seeds.reseed(BETWEEN_LOOPS, epoch, (loop << 8) + part)
