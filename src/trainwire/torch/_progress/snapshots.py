"""For state of which no other rank has a copy, such as FSDP2's: snapshots in this host's memory and in another's."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable

from msgspec.structs import replace

from trainwire._agent.worker.threads import Latch, start_thread
from trainwire._background import Notify
from trainwire.torch._progress.packing import Packed
from trainwire.torch._progress.peers import Mirror
from trainwire.torch._progress.records import HeldRecords, Label, NoRoomError, Records, body_of
from trainwire.torch._progress.state import State
from trainwire.torch._progress.team import Team
from trainwire.torch._progress.updates import GpuWork

_NOTICEABLE_S = 0.1
_SHARE_OF_TIME = 0.02


class Snapshots:
    """Two slots take turns, and a snapshot begins only once every rank's last one is safe. So one is always whole.

    A thread copies the tensors during the forward and backward passes, which leave them alone.
    """

    def __init__(
        self,
        every: int,
        team: Team,
        held: HeldRecords,
        records: Records,
        mirror: Mirror | None,
        label: Label,
        warn: Notify,
    ) -> None:
        self._every = every
        self._team = team
        self._held = held
        self._records = records
        self._mirror = mirror
        self._label = label
        self._warn = warn
        self._due = self._taken = 0
        self._not_before = 0.0
        self._copied = Latch()
        self._copied.set()

    def take_if_due(self, step: int, state: Callable[[], State]) -> None:
        if step < self._due:
            return
        are_safe = self._team.count("snapshots") == self._taken * self._team.size
        if not self._team.decide(f"snapshot/{step}", are_safe and time.monotonic() >= self._not_before):
            self._due = step + max(1, self._every // 4)
            return
        packed = self._records.pack(state())  # first, since nothing would set the latch if this raised
        if self._taken:
            self._held.drop_inherited()
        self._due, self._taken, self._copied = step + self._every, self._taken + 1, Latch()
        label = replace(self._label, kind="snapshot", step=step, slot=self._taken % 2)
        start_thread(functools.partial(self._write, label, packed, GpuWork(), self._copied))

    def await_copy(self) -> None:
        """If a copy outlasts the passes, snapshots become rare enough to cost little."""
        if not self._copied.is_set:
            began = time.monotonic()
            self._copied.wait()
            if (waited_s := time.monotonic() - began) > _NOTICEABLE_S:
                self._not_before = began + waited_s / _SHARE_OF_TIME

    def _write(self, label: Label, packed: Packed, gpu_work: GpuWork, copied: Latch) -> None:
        try:
            front = self._records.front(label, packed)
            with gpu_work.then_beside_training():
                fd = self._held.write(label, front, body_of(packed))
        except NoRoomError:
            return
        except (OSError, RuntimeError) as error:
            self._warn(f"Progress takes no more snapshots: {error}")
            return
        finally:
            copied.set()
        with contextlib.suppress(
            OSError, EOFError, RuntimeError
        ):  # a peer has died, which the script is about to learn
            if self._mirror:
                self._mirror.send_snapshot(fd, len(front) + sum(tensor.nbytes for tensor in packed.tensors))
            self._team.count("snapshots", 1)
