"""Finishes a step whose update was made before the fault, though the rest of it was not.

That rest may step a scheduler, or validate, and no loop can be entered in its middle. So the step runs again with its
update skipped, and what must not happen twice is then put back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from trainwire.torch._progress.buffers import Buffers
from trainwire.torch._progress.objects import Objects, are_same, sample
from trainwire.torch._progress.position import Position
from trainwire.torch._progress.state import Mark, State, Updated
from trainwire.torch._progress.updates import GpuWork, Updates


class LastMark:
    """The last place from which this rank can go on, and how far the weights have gone since."""

    def __init__(self, objects: Objects, updates: Updates, state_at: Callable[[Mark], State]) -> None:
        self.mark: Mark | None = None
        self.earlier: Mark | None = None
        self.position = Position()  # of the last step that has begun
        self.is_between_steps = False
        self.gpu_work = GpuWork()  # up to the mark
        self.untrained: dict[str, list[torch.Tensor]] = {}  # a sample, at the mark
        self.replay: Replay | None = None
        self._objects = objects
        self._updates = updates
        self._state_at = state_at
        self._buffers: Callable[[], bytes] = bytes
        self._weights_after_loop: list[torch.Tensor] | None = None

    def begin_step(self, position: Position, mark: Mark | None, buffers: Callable[[], bytes] = bytes) -> bool:
        """`buffers` stands in for those that the mark lacks. Returns whether the mark is a later one."""
        untrained = self._objects.sample_untrained() if mark else self.untrained
        is_new = mark is not None and (self.mark is None or mark.position.step > self.mark.position.step)
        with self._updates.lock:
            self.position, self._weights_after_loop, self.untrained = position, None, untrained
            self.is_between_steps = False
            if is_new:
                self.earlier = self.mark
            if mark:
                self.mark, self._buffers, self.gpu_work = mark, buffers, GpuWork()
            if self.replay and self.replay.is_over:
                self.replay = None
        return is_new

    def end_loop(self, is_between_steps: bool) -> None:
        self._weights_after_loop, self.is_between_steps = sample(self._objects.trained.values()), is_between_steps

    def state(self) -> State:
        """No update may be under way."""
        after_loop = self._weights_after_loop
        if after_loop and not are_same(after_loop, sample(self._objects.trained.values())):
            raise RuntimeError("the script has put other weights into the model since its last step")
        now = self._objects.sample_untrained()
        changed = tuple(name for name, before in self.untrained.items() if not are_same(before, now[name]))
        updated = Updated(self.position, self._updates.count, changed)
        state = self._state_at(self._with_buffers())._replace(earlier_mark=self.earlier, updated=updated)
        return self.replay.as_it_began(state) if self.replay else state

    def state_after(self, end: Mark) -> State:
        """At the end of a loop, with the way back to its last step."""
        return self._state_at(end)._replace(earlier_mark=self._with_buffers())

    def _with_buffers(self) -> Mark:
        assert self.mark
        return self.mark._replace(buffers=self.mark.buffers or self._buffers())


class Replay:
    def __init__(
        self, state: State, buffers_after: bytes, objects: Objects, buffers: Buffers, updates: Updates
    ) -> None:
        self.updated = state.updated
        self.is_over = False
        self._buffers_after = buffers_after
        self._changed: dict[str, Any] = objects.untrained_part(state.large, state.updated.changed)
        self._objects = objects
        self._buffers = buffers
        self._updates = updates
        updates.made_before = state.updated.updates

    def end_step(self, step: int) -> None:
        if step == self.updated.position.step:
            self._buffers.load(self._buffers_after)
            self._updates.count, self._updates.made_before = max(self._updates.count, self.updated.updates), 0
            self.is_over = True
            self.put_back()

    def put_back(self) -> None:
        """Once more at the next mark, for objects that are changed only after an epoch."""
        self._objects.load_part(self._changed)

    def as_it_began(self, now: State) -> State:
        """For a fault that comes meanwhile."""
        large = dict(now.large)
        for name, state in self._changed.items():
            large[name] = {**large[name], **state} if name in self._objects.modules else state
        changed = tuple(dict.fromkeys(now.updated.changed + self.updated.changed))
        updated = self.updated._replace(updates=max(self.updated.updates, now.updated.updates), changed=changed)
        return now._replace(large=large, updated=updated)
