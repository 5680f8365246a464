"""For DDP: saves nothing large while all is well, and after a fault leaves the state in its host's memory.

Between two updates the weights stand still, so another thread can copy them while this one waits for a dead peer.
What differs by rank is recorded as training goes, here and on another host:

- "own": the script's small objects, at each mark.
- "forward": the buffers and the loader's state, as soon as the forward pass is over. No rank can finish that step
  without this one's gradients, so the record is there even if this rank dies before it finishes the step itself.
"""

from __future__ import annotations

import threading
import time
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace

from trainwire.torch._progress.buffers import Buffers
from trainwire.torch._progress.peers import Mirror
from trainwire.torch._progress.records import HeldRecords, Kind, Label, Records, body_of
from trainwire.torch._progress.replay import LastMark
from trainwire.torch._progress.state import Mark
from trainwire.torch._progress.updates import Updates

_SLOTS = 3  # the last two marks, and the next
_FINISH_STEP_S = 0.25
_FINISH_AVERAGE_S = 5.0
_FINISH_UPDATE_S = 30.0

_by_model: weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Survivor]] = weakref.WeakKeyDictionary()


class Survivor:
    def __init__(
        self,
        last: LastMark,
        buffers: Buffers,
        updates: Updates,
        held: HeldRecords,
        records: Records,
        mirror: Mirror | None,
        label: Label,
    ) -> None:
        self._last = last
        self._buffers = buffers
        self._updates = updates
        self._held = held
        self._records = records
        self._mirror = mirror
        self._label = label
        self._marks = 0
        self._data = b""
        self._recorded: tuple[int, bytes, bytes] = (-1, b"", b"")
        self._hooks: list[Any] = []

    def watch(self, models: Sequence[torch.nn.Module]) -> None:
        """On a GPU, reading the buffers in mid-step would stall it, so there they are recorded only at marks."""
        if self._buffers and self._buffers.are_on_cpu:
            for model in models:
                _by_model[model] = weakref.ref(self)
                self._hooks.append(model.register_forward_hook(_after_forward))

    def record_mark(self, mark: Mark, is_new: bool) -> None:
        step, self._marks = mark.position.step, self._marks + is_new
        self._record_forward(step, mark.buffers, mark.data, self._marks)
        if mark.own:
            self._record("own", step, mark.own, self._marks, zlib.crc32(mark.own))
        if is_new and self._marks == 3:  # by now every rank has a mark of this attempt
            self._held.drop_inherited()

    def note_data(self, data: bytes, is_forward_over: bool) -> None:
        self._data = data
        if is_forward_over or not self._hooks:
            self.after_forward()

    def after_forward(self) -> None:
        if not self._last.replay:
            buffers = self._buffers.read() if self._hooks else b""
            self._record_forward(self._last.position.step + 1, buffers, self._data, self._marks + 1)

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
            if self._last.mark and not self._updates.is_under_way:
                is_past_mark = self._updates.count > self._last.mark.updates
                with (self._updates.gpu_work if is_past_mark else self._last.gpu_work).then_beside_training():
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
        if not self._last.mark or self._updates.count == self._last.mark.updates:
            return False
        may_be_averaging = bool(self._last.untrained) and still_s < _FINISH_STEP_S and waited_s < _FINISH_AVERAGE_S
        return waited_s < _FINISH_STEP_S or may_be_averaging

    def _write_whole(self) -> None:
        state = self._last.state()
        step, earlier = state.mark.position.step, state.earlier_mark.position.step if state.earlier_mark else -1
        label = replace(self._label, step=step, updates=state.updated.updates, earlier_step=earlier)
        with self._held.unless_host_has(label) as is_needed:
            if is_needed:
                packed = self._records.pack(state)
                self._held.write(label, self._records.front(label, packed), body_of(packed))

    def _record_forward(self, step: int, buffers: bytes, data: bytes, slot: int) -> None:
        if (buffers or data) and (step, buffers, data) != self._recorded:
            self._recorded = (step, buffers, data)
            self._record("forward", step, (buffers, data), slot)

    def _record(self, kind: Kind, step: int, content: object, slot: int, checksum: int = 0) -> None:
        label = replace(self._label, kind=kind, step=step, slot=slot % _SLOTS, checksum=checksum)
        front = self._records.front(label, self._records.pack(content))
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
