"""Looks at a worker's main thread from the side, a few times a second, so that the step itself is not touched."""

from __future__ import annotations

import contextlib
import gc
import glob
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from ._trainwire_activity import BACKWARD, CHECKPOINT, COMPUTE, DATA, SLEEP, WAIT, activity_of, waits_in
from ._trainwire_hooks import when_imported
from ._trainwire_loader_dumps import LoaderDumps
from ._trainwire_stacks import stack_from
from ._trainwire_torch import count_all_collectives, count_groups, ddp_setting, uses_gpu

_HEARTBEAT_S = 1.0
_SAMPLE_S = 0.15
# A sample holds up every rank of a job in lock-step. So once a first verdict is possible, a job that moves gets fewer.
_FIRST_VERDICT_S = 22.0
_THINNING = 4
_LONG_LOAD_S = 8.0
_GOLDEN = 0.618034  # spaces the samples unevenly, so that they cannot fall into step with the loop
_IDLE_CPU_S = 0.0002  # between two samples
_QUIET_CPU = 0.03  # Gloo's event loop wakes often even when nothing moves
_COMMUNICATION_THREADS = (b"pt_gloo", b"gloo", b"pt_nccl", b"NCCL", b"cuda", b"pt_tcpstore")
_BUSY_SHARE = 0.2  # of the main thread's time on a CPU
_SCAN_EVERY_S = 2.0
_SCAN_BUDGET = 0.0005  # of one CPU
_MAX_HELPERS_ASKED = 8


class Sampler:
    def __init__(self, has_peers: bool, has_gpu: bool = False, more_use: Callable[[], dict[str, Any]] = dict) -> None:
        """Make it in the main thread. `more_use` gives further fields of a `TimeUse`."""
        self.due = time.monotonic()
        self.on_first_step: Callable[[Any], None] | None = None  # it gets the optimizer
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
        self._earlier_steps = self._steps_at_load = 0
        self._more_use = more_use
        self._collecting_s = self._collecting_since = 0.0
        self.loader_dumps = LoaderDumps()
        self._loading_since: float | None = None
        self._loader_frames: list[Any] | None = None  # of the present wait for a batch
        gc.callbacks.append(self._time_collection)
        # PyTorch itself may be half imported now.
        when_imported("torch.optim", lambda _: when_imported("torch.compiler", self._count_steps))

    @property
    def steps_made(self) -> int:
        return self._earlier_steps + max(list(self._steps.values()), default=0)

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
            "loader_frames": self._look_into_loader(now),
        }
        self._sent_at = now
        return fields

    def _count_steps(self, compiler: Any) -> None:
        def count(optimizer: object, *_: object) -> None:
            # In a compiled step, a changing number would have PyTorch compile it again and again.
            if not is_compiling():
                self._steps[id(optimizer)] = self._steps.get(id(optimizer), 0) + 1
                if tell := self.on_first_step:
                    self.on_first_step = None
                    tell(optimizer)

        with contextlib.suppress(AttributeError, KeyError):  # then a report counts as a step
            is_compiling = compiler.is_compiling
            sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count)

    def _time_collection(self, phase: str, _info: object) -> None:
        """A collection holds the GIL, so no sample ever falls into one."""
        if phase == "start":
            self._collecting_since = time.monotonic()
        else:
            self._collecting_s += time.monotonic() - self._collecting_since

    def _look_into_loader(self, now: float) -> list[Any]:
        """Once in a long wait, since the signal by which it asks may cut a system call short."""
        if self._loading_since is None or now - self._loading_since < _LONG_LOAD_S:
            self._loader_frames = None
        elif self._loader_frames is None:
            self._loader_frames = self.loader_dumps.find_hang()
        return self._loader_frames or []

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
        if activity in (WAIT, SLEEP) and not is_asleep:
            activity = COMPUTE
        if wait == BACKWARD and (not is_asleep or self._cpu_use.is_helper_running()):
            wait = ""
        if wait and activity != CHECKPOINT:
            activity = WAIT
        is_same_wait = activity == DATA and is_asleep and self.steps_made == self._steps_at_load
        self._loading_since = (self._loading_since or time.monotonic()) if is_same_wait else None
        self._steps_at_load = self.steps_made
        (self._asleep if is_asleep else self._awake)[activity] += weight
        if line and activity != WAIT:
            self._lines[f"{activity} {line}"] += weight
        return wait if is_asleep else ""

    def _take_time_use(self, now: float) -> dict[str, Any]:
        self._on_gpu = self._on_gpu or uses_gpu()
        steps, self._steps = self._steps, {}
        self._earlier_steps += max(list(steps.values()), default=0)
        if steps and not self._has_stepped:
            self._has_stepped, self._thin_from = True, now + _FIRST_VERDICT_S
        collecting_s, self._collecting_s = self._collecting_s, 0.0
        use = {
            "collecting_s": collecting_s,
            **self._more_use(),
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


# What Linux's scheduler says of this process's threads. Elsewhere, it all reads as nothing.


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""


def _stat_fields(stat: bytes) -> list[bytes]:
    """From the state on."""
    return stat.rpartition(b") ")[2].split()


class CpuUse:
    def __init__(self) -> None:
        """Make it in the main thread."""
        self._main = f"/proc/self/task/{threading.get_native_id()}"
        self._stat_fd = -1
        with contextlib.suppress(OSError):  # it stays open, since each system call costs the main thread the GIL
            self._stat_fd = os.open(f"{self._main}/stat", os.O_RDONLY)
        self._machine = read("/proc/sys/kernel/random/boot_id").decode()[:13]
        self._totals = self._read_totals()
        self._scan_at = self._scanned_at = time.monotonic()
        self._by_task: dict[str, float] = {}
        self._helpers: list[str] = []  # the other threads that compute
        self._children_cpus = 0.0

    def is_main_asleep(self) -> bool:
        try:
            stat = os.pread(self._stat_fd, 96, 0)
        except OSError:
            return True
        return not stat.rpartition(b") ")[2].startswith(b"R")

    def is_helper_running(self) -> bool:
        return any(_stat_fields(read(f"{task}/stat"))[:1] == [b"R"] for task in self._helpers[:_MAX_HELPERS_ASKED])

    def take(self, now: float, seconds: float) -> dict[str, Any]:
        """Since the last call, which was `seconds` ago. The names are those of `TimeUse`."""
        if now >= self._scan_at:
            self._scan(now)
        before, self._totals = self._totals, self._read_totals()
        running_s, queued_s, process_s = (self._totals[index] - before[index] for index in range(3))
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        return {
            "running_s": running_s,
            "queued_s": queued_s,
            "cpu_s": process_s + self._children_cpus * seconds,
            "busy_threads": 1 + len(self._helpers),
            "cpus": f"{sum(1 << cpu for cpu in cpus):x}",
            "machine": self._machine,
        }

    def _read_totals(self) -> tuple[float, float, float]:
        running_ns, queued_ns = map(int, read(f"{self._main}/schedstat").split()[:2] or (0, 0))
        return running_ns / 1e9, queued_ns / 1e9, time.process_time()

    def _scan(self, now: float) -> None:
        """Finds the threads that compute, and what the loader's processes take."""
        began = time.thread_time()
        threads = glob.glob("/proc/self/task/*")
        children = [f"/proc/{int(pid)}" for pid in read(f"{self._main}/children").split()]
        before, self._by_task = self._by_task, {}
        for task in (*threads, *children):
            stat = read(f"{task}/stat")
            if (fields := _stat_fields(stat)) and not stat.partition(b"(")[2].startswith(_COMMUNICATION_THREADS):
                self._by_task[task] = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        used = {task: total - before.get(task, 0) for task, total in self._by_task.items()} if before else {}
        least = max(_BUSY_SHARE * used.get(self._main, 0), 0.015)
        own = f"/proc/self/task/{threading.get_native_id()}"  # it is running whenever it asks
        self._helpers = [task for task in threads if task not in (self._main, own) and used.get(task, 0) >= least]
        self._children_cpus = sum(used.get(child, 0) for child in children) / max(now - self._scanned_at, 1)
        self._scanned_at = now
        self._scan_at = now + max(_SCAN_EVERY_S, (time.thread_time() - began) / _SCAN_BUDGET)
