"""Keeps state in the hosts' memory for the next attempt: after a fault under DDP, and otherwise every few steps."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace

from trainwire._agent.protocol.events import KeepsState
from trainwire._agent.worker.session import Session
from trainwire._agent.worker.threads import Latch, start_thread
from trainwire._background import Notify
from trainwire.torch._progress.serialization import PackedState
from trainwire.torch._progress.state import Bookmark, LoopPosition, TrainingState
from trainwire.torch._progress.steps import GpuWork, StepTracker
from trainwire.torch._progress.transfer import (
    HeldRecords,
    NoRoomError,
    RecordCodec,
    RecordKind,
    RecordLabel,
    RecordMirror,
    StateTransfer,
)
from trainwire.torch._store_group import StoreGroup

_SLOTS = 3  # the last two marks, and the next
_FINISH_STEP_S = 0.25
_FINISH_AVERAGE_S = 5.0
_FINISH_UPDATE_S = 30.0
_NOTICEABLE_S = 0.1
_SHARE_OF_TIME = 0.02

_by_model: weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[JustInTimeSnapshot]] = weakref.WeakKeyDictionary()


class InMemoryState:
    """One rank's part in that. Making one waits for every rank."""

    def __init__(self, session: Session, group: StoreGroup, codec: RecordCodec, serial: int, warn: Notify) -> None:
        attempt = session.spec.attempt
        self.held = HeldRecords(session.held_memory, codec, serial, attempt, warn)
        self.transfer = StateTransfer(session.spec, group, self.held, codec)
        self.snapshot_every = 0  # unless it takes periodic snapshots
        self._session = session
        self._group = group
        self._codec = codec
        self._warn = warn
        self._label = RecordLabel("whole", serial, attempt, group.size, group.rank, 0)
        self._mirror: RecordMirror | None = None
        self._just_in_time: JustInTimeSnapshot | None = None
        self._periodic: PeriodicSnapshots | None = None
        session.link.send(KeepsState())

    def open_mirror(self) -> None:
        try:
            self._mirror = self.transfer.open_mirror()
        except (OSError, EOFError) as error:
            self._warn(f"rank {self._group.rank} keeps no copy of its own state on another host: {error}")

    def start(self, steps: StepTracker, snapshot_every: int, loaded: RecordLabel | None) -> None:
        self.held.drop_unneeded(loaded)
        self._steps = steps
        self._session.preemption.put_off_sigterm()
        shared = (self.held, self._codec, self._mirror, self._label)
        if not steps.updates.collectives.can_be_confirmed:
            if self._group.rank == 0:
                self._warn(
                    "Progress keeps no state in memory, since this PyTorch does not say when NCCL has aborted a "
                    "collective. Use PyTorch 2.7 or newer, or set TORCH_NCCL_ASYNC_ERROR_HANDLING=3."
                )
        elif steps.models:
            self._just_in_time = JustInTimeSnapshot(steps, *shared)
            steps.keeps_marks, steps.on_mark = True, self._just_in_time.record_mark
            self._session.link.hold_state = self._hold
        else:
            self.snapshot_every = snapshot_every
            self._periodic = PeriodicSnapshots(snapshot_every, self._group, *shared, self._warn)
            steps.updates.before_each = self._periodic.await_copy

    def snapshot_if_due(self, position: LoopPosition) -> None:
        if self._periodic:
            self._periodic.take_if_due(
                position.step, lambda: self._steps.state_before(position), self._steps.objects.are_finite
            )
            if not self._steps.objects.optimizers:  # then nothing tells when the weights change
                self._periodic.await_copy()

    def note_data(self, data: bytes) -> None:
        if self._just_in_time:
            self._just_in_time.note_data(data)

    def await_copy(self) -> None:
        if self._periodic:
            self._periodic.await_copy()

    def close(self) -> None:
        if self._just_in_time:
            self._just_in_time.close()
        if self._mirror:
            self._mirror.close()
        self._session.link.hold_state = None
        self.held.drop_own()

    def _hold(self, is_last: bool) -> None:
        try:
            assert self._just_in_time
            self._just_in_time.hold(is_last)
        except NoRoomError:
            pass
        except Exception as error:
            self._warn(f"rank {self._group.rank} cannot keep its state for the restart: {error}")


class JustInTimeSnapshot:
    """For DDP: saves nothing large while all is well, and after a fault leaves the state in its host's memory.

    Between two updates the weights stand still, so another thread can copy them while this one waits for a dead peer.
    What differs by rank is recorded as training goes, here and on another host:

    - "own": the script's small objects, at each mark.
    - "forward": the buffers and the loader's state, as soon as the forward pass is over. No rank can finish that step
      without this one's gradients, so the record is there even if this rank dies before it finishes the step itself.
    """

    def __init__(
        self, steps: StepTracker, held: HeldRecords, codec: RecordCodec, mirror: RecordMirror | None, label: RecordLabel
    ) -> None:
        self._steps = steps
        self._buffers = steps.buffers
        self._updates = steps.updates
        self._held = held
        self._codec = codec
        self._mirror = mirror
        self._label = label
        self._updates.confirms_each = True
        self._marks = 0
        self._data = b""
        self._recorded: tuple[int, bytes, bytes] = (-1, b"", b"")
        self._hooks: list[Any] = []
        # On a GPU, reading the buffers in mid-step would stall it, so there they are recorded only at marks.
        if self._buffers and self._buffers.are_on_cpu:
            for model in steps.models:
                _by_model[model] = weakref.ref(self)
                self._hooks.append(model.register_forward_hook(_after_forward))

    def record_mark(self, mark: Bookmark, is_new: bool) -> None:
        step, self._marks = mark.position.step, self._marks + is_new
        self._record_forward(step, mark.buffers, mark.data, self._marks)
        if mark.own:
            self._record("own", step, mark.own, self._marks, zlib.crc32(mark.own))
        if is_new and self._marks == 3:  # by now every rank has a mark of this attempt
            self._held.drop_inherited()

    def note_data(self, data: bytes) -> None:
        self._data = data
        if not self._hooks:
            self.after_forward()

    def after_forward(self) -> None:
        if not self._steps.replay:
            buffers = self._buffers.read() if self._hooks else b""
            self._record_forward(self._steps.position.step + 1, buffers, self._data, self._marks + 1)

    def hold(self, is_last: bool) -> None:
        """In another thread. After the last call the main thread stops, so that no step is made and then lost."""
        began = moved = time.monotonic()
        cpu_s = _main_thread_cpu_s()
        self._updates.lock.acquire()
        try:
            while self._is_worth_waiting(time.monotonic() - began, time.monotonic() - moved):
                self._updates.lock.release()
                time.sleep(0.002)
                if (now_s := _main_thread_cpu_s()) > cpu_s:
                    cpu_s, moved = now_s, time.monotonic()
                self._updates.lock.acquire()
            if self._steps.mark and not self._updates.is_under_way:
                is_past_mark = self._updates.count > self._steps.mark.updates
                with (self._updates.gpu_work if is_past_mark else self._steps.gpu_work).then_beside_training():
                    self._write_whole()
        finally:
            if not is_last:
                self._updates.lock.release()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _is_worth_waiting(self, waited_s: float, still_s: float) -> bool:
        """For the main thread to reach its next mark. It may never: a collective can follow the update."""
        if self._updates.is_under_way:
            return waited_s < _FINISH_UPDATE_S
        if not self._steps.mark or self._updates.count == self._steps.mark.updates:
            return False
        may_be_averaging = bool(self._steps.untrained) and still_s < _FINISH_STEP_S and waited_s < _FINISH_AVERAGE_S
        return waited_s < _FINISH_STEP_S or may_be_averaging

    def _write_whole(self) -> None:
        if not self._steps.objects.are_finite():
            return
        state = self._steps.state()
        step, earlier = state.mark.position.step, state.earlier_mark.position.step if state.earlier_mark else -1
        label = replace(self._label, step=step, updates=state.updated.updates, earlier_step=earlier)
        with self._held.unless_host_has(label) as is_needed:
            if is_needed:
                packed = self._codec.pack(state)
                self._held.write_state(label, self._codec.front(label, packed), packed)

    def _record_forward(self, step: int, buffers: bytes, data: bytes, slot: int) -> None:
        if (buffers or data) and (step, buffers, data) != self._recorded:
            self._recorded = (step, buffers, data)
            self._record("forward", step, (buffers, data), slot)

    def _record(self, kind: RecordKind, step: int, content: object, slot: int, checksum: int = 0) -> None:
        label = replace(self._label, kind=kind, step=step, slot=slot % _SLOTS, checksum=checksum)
        front = self._codec.front(label, self._codec.pack(content))
        self._held.write(label, front)
        if self._mirror:
            self._mirror.send(front)


def _main_thread_cpu_s() -> float:
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.process_time() - time.thread_time()
    return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_forward(model: Any, *_: object) -> None:
    """A plain function, so that the model can still be copied and pickled."""
    is_training = model.module.training or torch.is_grad_enabled()  # Lightning leaves DDP's own flag off
    if is_training and (reference := _by_model.get(model)) and (survivor := reference()):
        survivor.after_forward()


class PeriodicSnapshots:
    """For state of which no other rank has a copy, such as FSDP2's: in this host's memory and in another's.

    Two slots take turns, and a snapshot begins only once every rank's last one is safe. So one is always whole.
    A thread copies the tensors during the forward and backward passes, which leave them alone.
    """

    def __init__(
        self,
        every: int,
        group: StoreGroup,
        held: HeldRecords,
        codec: RecordCodec,
        mirror: RecordMirror | None,
        label: RecordLabel,
        warn: Notify,
    ) -> None:
        self._every = every
        self._group = group
        self._held = held
        self._codec = codec
        self._mirror = mirror
        self._label = label
        self._warn = warn
        self._due = self._taken = 0
        self._not_before = 0.0
        self._copied = Latch()
        self._copied.set()

    def take_if_due(self, step: int, state: Callable[[], TrainingState], is_finite: Callable[[], bool]) -> None:
        if step < self._due:
            return
        are_safe = self._group.count("snapshots") == self._taken * self._group.size
        if not self._group.decide(f"snapshot/{step}", are_safe and time.monotonic() >= self._not_before):
            self._due = step + max(1, self._every // 4)
            return
        if not is_finite():  # then this one is never whole, and no later one takes the last good one's slot
            self._due, self._taken = step + self._every, self._taken + 1
            return
        packed = self._codec.pack(state())  # first, since nothing would set the latch if this raised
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

    def _write(self, label: RecordLabel, packed: PackedState, gpu_work: GpuWork, copied: Latch) -> None:
        try:
            front = self._codec.front(label, packed)
            with gpu_work.then_beside_training():
                fd = self._held.write_state(label, front, packed)
        except NoRoomError:
            return
        except (OSError, RuntimeError) as error:
            self._warn(f"Progress takes no more snapshots: {error}")
            return
        finally:
            copied.set()
        # A peer may have died, which the script is about to learn.
        with contextlib.suppress(OSError, EOFError, RuntimeError):
            if self._mirror:
                self._mirror.send_snapshot(fd, len(front) + sum(tensor.nbytes for tensor in packed.tensors))
            self._group.count("snapshots", 1)
