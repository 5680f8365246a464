"""Looks at a worker's main thread from the side, a few times a second, so that the step itself is not touched."""

from __future__ import annotations

import os
import sys
import threading
import time
from types import FrameType

from trainwire._net.inventory import read_kernel_file
from trainwire._protocol.events import Heartbeat
from trainwire._worker.link import Link
from trainwire._worker.specs import Framework, WorkerSpec
from trainwire._worker.stacks import stack_from

_HEARTBEAT_S = 1.0
_SAMPLE_S = 0.25
_GOLDEN = 0.618034  # spaces the samples unevenly, so that they cannot fall into step with the loop
_IDLE_CPU_S = 0.0002  # between two samples
_QUIET_CPU = 0.03  # Gloo's event loop wakes often even when nothing moves


class HeartbeatSampler:
    def __init__(self, spec: WorkerSpec, framework: Framework, link: Link) -> None:
        """Make it in the main thread."""
        self._framework = framework
        self._link = link
        self._main = threading.get_ident()
        self._stat_file = f"/proc/self/task/{threading.get_native_id()}/stat"
        self._clock = time.pthread_getcpuclockid(self._main) if hasattr(time, "pthread_getcpuclockid") else None
        self._on_gpu = bool(spec.gpus)
        self._has_peers = spec.world_size > 1
        self._position: object = None
        self._cpu = 0.0
        self._activity = (0.0, 0)
        self._moved = self._stirred = self._sent_at = self._due = time.monotonic()
        self._phase = 0.0
        self._samples = self._samples_waiting = 0

    def tick(self, bytes_stored: int) -> float:
        """Returns the seconds until the next is due."""
        now = time.monotonic()
        if now >= self._due and (frame := sys._current_frames().get(self._main)):
            self._phase = (self._phase + _GOLDEN) % 1
            self._due = now + _SAMPLE_S * (0.5 + self._phase)
            collectives = self._framework.count_collectives()
            waits_in = self._sample(frame, collectives, now)
            if now - self._sent_at >= _HEARTBEAT_S:
                frames = stack_from(frame)
                del frame  # it keeps the user's tensors alive, and sending may wait
                still, blocked = now - self._moved, self._blocked_s(waits_in, now)
                counts = (self._samples, self._samples_waiting)
                self._link.send(Heartbeat(frames, collectives, waits_in, still, blocked, *counts, bytes_stored))
                self._sent_at, self._samples, self._samples_waiting = now, 0, 0
        return max(0.01, self._due - time.monotonic())

    def _sample(self, frame: FrameType, collectives: int | None, now: float) -> str:
        position = (id(frame.f_code), frame.f_lasti, frame.f_back and frame.f_back.f_lasti, collectives)
        waits_in = self._link.waits_in or self._framework.waits_in(frame)
        cpu = time.clock_gettime(self._clock) if self._clock else time.process_time() - time.thread_time()
        # A thread that waits for a GPU spins, so there only the count of collectives tells.
        may_spin = self._on_gpu and self._has_peers and collectives is not None
        if position != self._position or (cpu - self._cpu > _IDLE_CPU_S and not may_spin):
            self._moved = now
        self._position, self._cpu = position, cpu
        if waits_in and read_kernel_file(self._stat_file).rpartition(") ")[2].startswith("R"):
            waits_in = ""  # it computes there
        self._samples += 1
        self._samples_waiting += bool(waits_in)
        return waits_in

    def _blocked_s(self, waits_in: str, now: float) -> float:
        """Rules out a large transfer, another thread's work, a long kernel, and peers outside the job."""
        is_waiting = waits_in and now - self._moved > _HEARTBEAT_S and not self._on_gpu
        if not (is_waiting and self._framework.talks_only_within_job()):
            self._stirred = now
            return 0.0
        written = read_kernel_file(f"/proc/{os.getpid()}/io").split()[3:4]
        cpu, sent = time.process_time() - time.thread_time(), int(written[0] if written else 0) - self._link.bytes_sent
        if not written or sent != self._activity[1] or cpu - self._activity[0] > _QUIET_CPU * (now - self._sent_at):
            self._stirred = now
        self._activity = (cpu, sent)
        return now - self._stirred
