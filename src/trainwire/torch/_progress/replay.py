"""Finishes a step whose update was made before the fault, though the rest of it was not.

That rest may step a scheduler, or validate, and no loop can be entered in its middle. So the step runs again with its
update skipped, and what must not happen twice is then put back.
"""

from __future__ import annotations

from typing import Any

from trainwire.torch._progress.buffers import Buffers
from trainwire.torch._progress.objects import Objects
from trainwire.torch._progress.state import State
from trainwire.torch._progress.updates import Updates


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
