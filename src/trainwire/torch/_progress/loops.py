"""The public class. Importing it does not import torch."""

from __future__ import annotations

import dis
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

from trainwire._run.config import check_count
from trainwire.torch._progress.state import LoopExit, LoopPosition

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
            `"10min"`, `"2h"` or a `timedelta`, or None for only at a pre-emption. Unless it is None, the end of
            training writes one too.
        snapshot_every: The steps between two snapshots in memory, where no other rank has a copy of the state, as with
            FSDP2 or one worker.
        directory: Where checkpoints go instead of the run directory. Every host must see it. A later `Progress`
            of the process gets a folder inside it. Under torchrun or plain `python`, none are written without it.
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
        from trainwire.torch._progress.objects import StatefulObjects
        from trainwire.torch._progress.recovery import Recovery, check_options

        options, kept = check_options(save_every, snapshot_every, directory), StatefulObjects(objects)
        self._recovery = Recovery(options, kept.meshes)
        self._recovery.attach(kept)
        self._target = self._recovery.mark.position if self._recovery.mark else None  # until the loops are there
        self._position = self._target or LoopPosition()
        self._step = self._position.step
        self._is_in_step = False
        self._loops = 0
        self._in_epoch: tuple[int, int] | None = None  # the loop and the epoch
        self._parts = 0
        self._is_inner_finished = True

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
        count, loop = check_count("Progress.epochs({!r})", count, 0), self._next_loop()
        self._recovery.numbers.enter(_caller())
        if self._target and loop < self._target.loop:
            return
        how: LoopExit = "failed"
        caller, next_epoch = _callers_code(), count
        try:
            for epoch in range(self._target.epoch if self._target and loop == self._target.loop else 0, count):
                self._in_epoch, self._parts = (loop, epoch), 0
                self._recovery.begin_epoch()
                self._seed_between_loops(loop, epoch, 0)
                yield epoch
            self._end_step()
            how = "finished"
        except GeneratorExit:
            how, next_epoch = _how_left(caller), epoch + 1 if self._parts else epoch  # it may have left at the top
            raise
        finally:
            self._in_epoch = None
            is_whole = how == "finished" or (how == "left" and self._is_inner_finished and not self._is_in_step)
            if self._loops == loop + 1 and not sys.is_finalizing():  # or its generator is collected only now
                end = LoopPosition(self._step, loop, next_epoch, part=-1)  # before the top of the next epoch
                self._recovery.end_training(how, end if is_whole else None, loop)
        self._seed_between_loops(loop, count, 0)

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the loader's batches, but for those that are done. Each is a step.

        A `DataLoader` skips without loading, and a `StatefulDataLoader` goes on from its own state. Any other iterable
        is read up to the place. It calls the sampler's `set_epoch`, unless your script does.
        """
        from trainwire.torch._progress.data import LoaderPass

        self._recovery.numbers.enter(_caller())
        start, is_done = self._enter_loop()
        if not (is_done or start.is_over):
            how: LoopExit = "failed"
            one_pass, caller = LoaderPass(loader, start, self._recovery), _callers_code()
            try:
                for position, batch in one_pass:
                    self._begin_step(position)
                    if state := one_pass.state():
                        self._recovery.note_data(state)
                    yield batch
                    self._end_step()
                how = "finished"
            except GeneratorExit:
                how = _how_left(caller)
                raise
            finally:
                self._leave_loop(start, how, LoopPosition(self._step, start.loop, is_over=True))
        elif not is_done:
            self._recovery.end_training("finished", start, start.loop, may_follow=True)
        self._seed_between_loops(start.loop, start.epoch, start.part + 1)

    def steps(self, count: int) -> Iterator[int]:
        """Yields the numbers from 0 to `count - 1`, but for the steps that are done. It is for loops with no loader."""
        from trainwire.torch._progress.data import STEP

        count = check_count("Progress.steps({!r})", count, 0)
        self._recovery.numbers.enter(_caller())
        start, is_done = self._enter_loop()
        if not is_done:
            how: LoopExit = "failed"
            caller = _callers_code()
            try:
                for item in range(start.item, count):
                    position = LoopPosition(self._step, start.loop, start.epoch, start.part, item)
                    self._recovery.seeds.reseed(STEP, position.step)
                    self._begin_step(position)
                    yield item
                    self._end_step()
                how = "finished"
            except GeneratorExit:
                how = _how_left(caller)
                raise
            finally:
                self._leave_loop(start, how, LoopPosition(self._step, start.loop, item=max(count, start.item)))
        self._seed_between_loops(start.loop, start.epoch, start.part + 1)

    def _next_loop(self) -> int:
        if not self._loops:
            self._recovery.begin_training()
        self._loops += 1
        return self._loops - 1

    def _enter_loop(self) -> tuple[LoopPosition, bool]:
        """Where it starts, and whether an earlier attempt finished it."""
        self._end_step()  # the script may have left a loop whose generator it still holds
        if self._in_epoch:
            start, self._parts = LoopPosition(self._step, *self._in_epoch, self._parts), self._parts + 1
        else:
            start = LoopPosition(self._step, self._next_loop())
        if not (target := self._target):
            return start, False
        if start.inner_loop < target.inner_loop:
            return start, True
        self._target = None
        if start.inner_loop > target.inner_loop:
            return start, False
        self._recovery.load_small_state(is_last=True)
        return target, False

    def _begin_step(self, position: LoopPosition) -> None:
        self._position, self._is_in_step = position, True
        self._recovery.begin_step(position)

    def _end_step(self) -> None:
        if self._is_in_step:
            self._step, self._is_in_step = self._position.step + 1, False
            self._recovery.end_step(self._position.step)

    def _leave_loop(self, start: LoopPosition, how: LoopExit, end: LoopPosition) -> None:
        """`end` counts if this is an outermost loop that has finished."""
        if self._position.inner_loop > start.inner_loop or sys.is_finalizing():  # its generator is collected only now
            return
        self._end_step()
        self._is_inner_finished = is_finished = how == "finished"
        self._recovery.end_loop(how)
        if not self._in_epoch:
            self._recovery.end_training(how, end if is_finished else None, start.loop, may_follow=is_finished)

    def _seed_between_loops(self, loop: int, epoch: int, part: int) -> None:
        from trainwire.torch._progress.data import BETWEEN_LOOPS

        self._recovery.seeds.reseed(BETWEEN_LOOPS, epoch, (loop << 8) + part)


def _caller() -> FrameType | None:
    """The frame that runs a `for` over one of the loops, also through generators such as tqdm's."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def _callers_code() -> object:
    return frame.f_code if (frame := _caller()) else None


def _how_left(callers_code: object) -> LoopExit:
    """Python closes a generator alike for a `break` and for an exception. But only a `break` or a `return` gets to
    the instruction that drops it. To take one of these for an exception is safe: the last step is then run again.
    """
    if not (frame := _caller()) or frame.f_code is not callers_code:
        return "failed"
    return "left" if dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER") else "failed"
