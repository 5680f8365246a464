"""What Linux's scheduler says of this process's threads. Elsewhere, it all reads as nothing."""

from __future__ import annotations

import contextlib
import glob
import os
import threading
import time
from typing import Any

_COMMUNICATION_THREADS = (b"pt_gloo", b"gloo", b"pt_nccl", b"NCCL", b"cuda", b"pt_tcpstore")
_BUSY_SHARE = 0.2  # of the main thread's time on a CPU
_SCAN_EVERY_S = 2.0
_SCAN_BUDGET = 0.0005  # of one CPU
_MAX_HELPERS_ASKED = 8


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
