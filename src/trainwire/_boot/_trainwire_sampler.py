"""Looks at a worker's main thread from the side, a few times a second, so that the step itself is not touched."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections import Counter
from types import FrameType
from typing import Any

from ._trainwire_activity import BACKWARD, CHECKPOINT, COMPUTE, WAIT, activity_of, waits_in
from ._trainwire_cpu import CpuUse, read
from ._trainwire_hooks import when_imported
from ._trainwire_stacks import stack_from
from ._trainwire_torch import count_all_collectives, count_groups, ddp_setting, uses_gpu

_HEARTBEAT_S = 1.0
_SAMPLE_S = 0.15
# A sample holds up every rank of a job in lock-step. So once a first verdict is possible, a job that moves gets fewer.
_FIRST_VERDICT_S = 22.0
_THINNING = 4
_GOLDEN = 0.618034  # spaces the samples unevenly, so that they cannot fall into step with the loop
_IDLE_CPU_S = 0.0002  # between two samples
_QUIET_CPU = 0.03  # Gloo's event loop wakes often even when nothing moves


class Sampler:
    def __init__(self, has_peers: bool, has_gpu: bool = False) -> None:
        """Make it in the main thread."""
        self.due = time.monotonic()
        self._main = threading.get_ident()
        self._clock = time.pthread_getcpuclockid(self._main) if hasattr(time, "pthread_getcpuclockid") else None
        self._has_peers = has_peers
        self._on_gpu = has_gpu
        self._cpu_use = CpuUse()
        self._position: object = None
        self._cpu = 0.0
        self._activity = (0.0, 0)
        self._moved = self._stirred = self._sent_at = self.due
        self._phase = 0.0
        self._weight = 1  # how many samples the next one stands for
        self._thin_from = self.due + _FIRST_VERDICT_S
        self._has_stepped = False
        self._awake: Counter[str] = Counter()
        self._asleep: Counter[str] = Counter()
        self._lines: Counter[str] = Counter()
        self._steps: dict[int, int] = {}  # by optimizer
        # PyTorch itself may be half imported now.
        when_imported("torch.optim", lambda _: when_imported("torch.compiler", self._count_steps))

    def sample(self, now: float, own_wait: str = "", own_bytes: int = 0) -> dict[str, Any] | None:
        """Call it when `due`. Once a second, it returns the fields of a `Heartbeat`.

        `own_wait` is the call of trainwire's in which the worker waits for its peers, if any, and `own_bytes` is how
        much trainwire itself has written so far.
        """
        self._phase = (self._phase + _GOLDEN) % 1
        weight = self._weight
        self._weight = _THINNING if now >= self._thin_from and now - self._moved < _HEARTBEAT_S else 1
        self.due = now + self._weight * _SAMPLE_S * (0.5 + self._phase)
        if not (frame := sys._current_frames().get(self._main)):
            return None
        collectives = count_all_collectives()
        self._note_movement(frame, collectives, now)
        wait = self._note_activity(frame, own_wait or waits_in(frame), weight)
        if now - self._sent_at < _HEARTBEAT_S:
            return None
        fields = {
            "frames": stack_from(frame),
            "collectives": collectives,
            "waits_in": wait,
            "still_s": now - self._moved,
            "blocked_s": self._blocked_s(wait, now, own_bytes),
            "time_use": self._take_time_use(now),
        }
        self._sent_at = now
        return fields

    def _count_steps(self, compiler: Any) -> None:
        def count(optimizer: object, *_: object) -> None:
            # In a compiled step, a changing number would have PyTorch compile it again and again.
            if not is_compiling():
                self._steps[id(optimizer)] = self._steps.get(id(optimizer), 0) + 1

        with contextlib.suppress(AttributeError, KeyError):  # then a report counts as a step
            is_compiling = compiler.is_compiling
            sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count)

    def _note_movement(self, frame: FrameType, collectives: int | None, now: float) -> None:
        position = (id(frame.f_code), frame.f_lasti, frame.f_back and frame.f_back.f_lasti, collectives)
        cpu = time.clock_gettime(self._clock) if self._clock else time.process_time() - time.thread_time()
        # A thread that waits for a GPU spins, so there only the count of collectives tells.
        may_spin = self._on_gpu and self._has_peers and collectives is not None
        if position != self._position or (cpu - self._cpu > _IDLE_CPU_S and not may_spin):
            self._moved = now
        self._position, self._cpu = position, cpu

    def _note_activity(self, frame: FrameType, wait: str, weight: int) -> str:
        """Returns `wait` if the thread does sleep there."""
        activity, line = activity_of(frame)
        is_asleep = self._cpu_use.is_main_asleep()
        if activity == WAIT and not is_asleep:
            activity = COMPUTE
        if wait == BACKWARD and (not is_asleep or self._cpu_use.is_helper_running()):
            wait = ""
        if wait and activity != CHECKPOINT:
            activity = WAIT
        (self._asleep if is_asleep else self._awake)[activity] += weight
        if line and activity != WAIT:
            self._lines[f"{activity} {line}"] += weight
        return wait if is_asleep else ""

    def _take_time_use(self, now: float) -> dict[str, Any]:
        self._on_gpu = self._on_gpu or uses_gpu()
        steps, self._steps = self._steps, {}
        if steps and not self._has_stepped:
            self._has_stepped, self._thin_from = True, now + _FIRST_VERDICT_S
        use = {
            "seconds": now - self._sent_at,
            "steps": max(list(steps.values()), default=0),
            "awake": dict(self._awake),
            "asleep": dict(self._asleep),
            "lines": dict(self._lines),
            "on_gpu": self._on_gpu,
            "ddp_setting": ddp_setting(),
            **self._cpu_use.take(now, now - self._sent_at),
        }
        for counter in (self._awake, self._asleep, self._lines):
            counter.clear()
        return use

    def _blocked_s(self, wait: str, now: float, own_bytes: int) -> float:
        """Rules out a large transfer, another thread's work, a long kernel, and peers outside the job."""
        is_waiting = wait and now - self._moved > _HEARTBEAT_S and not self._on_gpu
        if not (is_waiting and count_groups() == 1):  # another group may reach outside, as to an inference server
            self._stirred = now
            return 0.0
        written = read(f"/proc/{os.getpid()}/io").split()[3:4]
        cpu, sent = time.process_time() - time.thread_time(), int(written[0] if written else 0) - own_bytes
        if not written or sent != self._activity[1] or cpu - self._activity[0] > _QUIET_CPU * (now - self._sent_at):
            self._stirred = now
        self._activity = (cpu, sent)
        return now - self._stirred
