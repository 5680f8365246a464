"""Keeps the points that a trainer passes in the hosts' memory, in under 1% of the time."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from trainwire._agent.worker.threads import start_thread
from trainwire._background import Notify
from trainwire.torch._progress.checkpoints import SaveSchedule
from trainwire.torch._progress.objects import are_same
from trainwire.torch._progress.state import Bookmark, TrainingState
from trainwire.torch._progress.steps import GpuWork, UpdateTracker
from trainwire.torch._progress.transfer import HeldRecords, NoRoomError, RecordCodec, RecordLabel, RecordMirror
from trainwire.torch._store_group import StoreGroup
from trainwire.torch._trainers.objects import TrainedObjects

BEFORE_STEP, AFTER_UPDATE, AT_END = range(3)  # the kinds of point, in a position's `part`

_SLOTS = 3  # a rank is at most two points ahead of the one that a survivor can go on from
_FINISH_UPDATE_S = 30.0
_UNNOTICED_S = 0.25  # once in a training
_AWAIT_PEERS_S = 30.0
_GIVEN_UP = 1 << 40
_GUESSED_BYTES_A_SECOND = 5e8
_NETWORK_WEIGHT = 0.05  # a copy to the next host competes with the gradients, but holds up no step


class Budget(NamedTuple):
    share: float  # of the time
    allowance_s: float  # so that a short job loses nothing either

    def pays_at(self, spent_s: float) -> float:
        """How long training must have lasted."""
        return (spent_s - self.allowance_s) / self.share


RECORDS = Budget(0.005, 2.0)
SNAPSHOTS = {True: Budget(0.002, 0.3), False: Budget(0.008, 0.3)}  # by whether there are records too
_QUICK_S = 0.015  # only such snapshots have the allowance


class Point(NamedTuple):
    mark: Bookmark  # its `updates` numbers the points
    shared: Any  # what all ranks have alike, beside the mark's settings
    note: str
    sample: list[torch.Tensor]


class Memory(NamedTuple):
    held: HeldRecords
    codec: RecordCodec
    label: RecordLabel
    group: StoreGroup
    warn: Notify

    def label_of(self, point: Point, **more: Any) -> RecordLabel:
        return replace(self.label, step=point.mark.position.step, updates=point.mark.updates, note=point.note, **more)


class SurvivorRecords:
    """For DDP: each rank records its small state at every point, and after a fault a survivor adds the weights.

    No rank makes an update until all have recorded the point that follows it. So whichever weights a survivor has,
    the dead rank's state is there to match them.
    """

    def __init__(
        self,
        memory: Memory,
        mirror: RecordMirror | None,
        objects: TrainedObjects,
        updates: UpdateTracker,
        state_at: Callable[[Point], TrainingState],
    ) -> None:
        self.is_on = True
        self._memory, self._mirror, self._objects, self._updates = memory, mirror, objects, updates
        updates.confirms_each = True
        self._state_at = state_at
        self._points: list[Point] = []  # those that go with the weights as they are
        self._count_at_points = 0
        self._gpu_work = GpuWork()
        self._gates = 0
        self._is_before_update = self._has_peer_failed = False
        self._began, self._spent_s = time.monotonic(), 0.0

    def record(self, point: Point, began: float) -> None:
        """`began`: when the work on this point did."""
        memory = self._memory
        label = memory.label_of(point, kind="own", slot=point.mark.updates % _SLOTS)
        front = memory.codec.front(label, memory.codec.pack(point.mark._replace(settings={})))
        memory.held.write(label, front)
        if self._mirror:
            self._mirror.send(front)
        self._spent_s += time.monotonic() - began
        if RECORDS.pays_at(self._spent_s) > time.monotonic() - self._began:
            self.give_up()

    def await_peers(self) -> None:
        """Between recording the point after an update, and making that update."""
        group, began = self._memory.group, time.monotonic()
        self._gates += 1
        count = group.count("points", 1)
        self._spent_s += time.monotonic() - began
        while count < self._gates * group.size:
            if self._has_peer_failed:  # in Gloo's words, by which the run knows that a peer's death explains it
                raise RuntimeError("Connection closed by peer, before an update of the weights")
            if (waited_s := time.monotonic() - began) > _AWAIT_PEERS_S:
                self.give_up()
            time.sleep(min(0.1, 0.0001 + waited_s / 20))
            count = group.count("points")
        self.is_on &= count < _GIVEN_UP
        self._is_before_update = True

    def reach(self, point: Point, began: float) -> None:
        """The weights are now those of this point."""
        with self._updates.lock:
            earlier = self._points[-1:] if self._count_at_points == self._updates.count else []
            self._points, self._count_at_points = [*earlier, point], self._updates.count
            self._gpu_work, self._is_before_update = GpuWork(), False
        self._spent_s += time.monotonic() - began

    def give_up(self) -> None:
        """From now on, a fault goes back to the last snapshot."""
        if self.is_on:
            self.is_on = False
            self._memory.group.count("points", _GIVEN_UP)

    def hold(self, is_last: bool) -> None:
        """In any thread. After the last call the main thread stops, so that no step is made and then lost."""
        self._has_peer_failed, lock = True, self._updates.lock
        is_main = threading.current_thread() is threading.main_thread()
        deadline = time.monotonic() + (0 if is_main else _FINISH_UPDATE_S)
        lock.acquire()
        try:
            while self._is_before_update and time.monotonic() < deadline:
                lock.release()
                time.sleep(0.002)
                lock.acquire()
            if self.is_on and not self._updates.is_under_way and self._count_at_points == self._updates.count:
                with self._gpu_work.then_beside_training(), contextlib.suppress(NoRoomError):
                    self._write_whole()
        except Exception as error:
            self._memory.warn(f"rank {self._memory.group.rank} cannot keep its state for the restart: {error}")
        finally:
            if not is_last:
                lock.release()

    def stop_waiting(self) -> None:
        """The main thread has failed, and will reach no further point."""
        self._is_before_update = False

    def _write_whole(self) -> None:
        now, memory = self._objects.sample(), self._memory
        points = [point for point in self._points if are_same(point.sample, now)]
        if not (points and self._objects.trains_as_at_start and self._objects.are_finite()):
            return
        earlier = points[0].mark.updates if len(points) > 1 else -1
        label = memory.label_of(points[-1], kind="whole", earlier_step=earlier, is_shared=True)
        with memory.held.unless_host_has(label) as is_needed:
            if is_needed:
                marks = [point.mark._replace(own=b"", data=memory.codec.freeze(point.shared)) for point in points]
                packed = memory.codec.pack(self._state_at(points[-1])._replace(mark=marks[-1], earlier_mark=marks[0]))
                memory.held.write_state(label, memory.codec.front(label, packed), packed)
                if not are_same(now, self._objects.sample()):  # a callback has swapped other weights in meanwhile
                    memory.held.discard(label)


class Snapshots:
    """All that a rank has, in this host's memory and the next one's. Under DDP, only rank 0's holds the weights.

    Two slots take turns, and one begins only once every rank's last is safe. So one is always whole.
    """

    def __init__(
        self,
        memory: Memory,
        mirror: RecordMirror | None,
        objects: TrainedObjects,
        is_shared: bool,
        every: int | None,
        step: int,
    ) -> None:
        """`every`: the steps between two, unless the budget is to decide."""
        self._memory, self._mirror, self._is_shared, self._every = memory, mirror, is_shared, every
        self._schedule = SaveSchedule(timedelta(), memory.group, step - 1, "snapshot")
        self._began, self._not_before_step = time.time(), step
        self._objects = objects
        self._guess_s = objects.bytes_to_keep / _GUESSED_BYTES_A_SECOND
        self._taken = 0

    def is_due(self, step: int) -> bool:
        if step < max(self._schedule.due, self._not_before_step):
            return False
        due_at = 0.0 if self._every else self._affordable_at()
        return self._schedule.is_due(step, due_at if self._are_safe() else max(due_at, time.time() + 0.001))

    def is_due_at_end(self) -> bool:
        """So that a fault in what follows, such as another training, does not repeat any of this one."""
        if self._memory.group.count("snapshots-stopped"):
            return False
        pays = SNAPSHOTS[self._is_shared].pays_at(self._mean_s() / 2) < time.time() - self._began
        is_affordable = self._every or pays or self._mean_s() < _UNNOTICED_S
        if not self._memory.group.decide("snapshot/end", bool(is_affordable)):
            return False
        deadline = time.monotonic() + _AWAIT_PEERS_S
        while not self._are_safe() and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._are_safe()

    def take(self, point: Point, state_at: Callable[[Point], TrainingState], began: float) -> Callable[[], None]:
        """Returns what sends it to the next host."""
        memory = self._memory
        self._taken += 1
        self._not_before_step = point.mark.position.step + (self._every or 1)
        label = memory.label_of(point, kind="snapshot", slot=self._taken % 2, is_shared=self._is_shared)
        if not self._objects.are_finite():  # then this one is never whole, and none takes the last good one's slot
            return self._stop()
        try:
            packed = memory.codec.pack(state_at(point))
            front = memory.codec.front(label, packed)
            fd = memory.held.write_state(label, front, packed)
        except NoRoomError:
            return self._stop()
        size = len(front) + sum(tensor.nbytes for tensor in packed.tensors)
        if self._taken > 1:
            memory.held.drop_inherited()
        return functools.partial(self._send, fd, size, time.monotonic() - began)

    def take_beside_training(self, point: Point, state_at: Callable[[Point], TrainingState], began: float) -> None:
        start_thread(self.take(point, state_at, began))

    def _stop(self) -> Callable[[], None]:
        self._memory.group.count("snapshots-stopped", 1)
        return lambda: None

    def _send(self, fd: int, size: int, copy_s: float) -> None:
        began, cpu_s = time.monotonic(), time.thread_time()
        # A peer may have died, which the job is about to learn.
        with contextlib.suppress(OSError, EOFError, RuntimeError):
            if self._mirror:
                self._mirror.send_snapshot(fd, size)
            if self._memory.group.rank == 0:  # the receiver needs as much of a CPU
                sending_s = 2 * (time.thread_time() - cpu_s) + _NETWORK_WEIGHT * (time.monotonic() - began)
                self._memory.group.count("snapshot-microseconds", int(1e6 * (copy_s + sending_s)))
            self._memory.group.count("snapshots", 1)

    def _are_safe(self) -> bool:
        return self._memory.group.count("snapshots") >= self._taken * self._memory.group.size

    def _mean_s(self) -> float:
        return self._memory.group.count("snapshot-microseconds") / 1e6 / self._taken if self._taken else self._guess_s

    def _affordable_at(self) -> float:
        budget, mean_s = SNAPSHOTS[self._is_shared], self._mean_s()
        budget = budget if mean_s < _QUICK_S else budget._replace(allowance_s=0)
        return self._began + budget.pays_at(mean_s * (self._taken + 1))
