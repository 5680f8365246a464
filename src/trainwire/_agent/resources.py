"""What this machine has for workers."""

from __future__ import annotations

import math
import os
import re
import subprocess

import psutil

from trainwire._net.inventory import read_kernel_file

_BUSY = ("user", "nice", "system", "irq", "softirq")


def visible_gpus() -> list[str]:
    """This machine's GPUs, found without starting CUDA."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        ids = [entry.strip() for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        # CUDA ignores an invalid entry, such as -1, and all that follow it.
        valid = [entry.isdigit() or entry.startswith(("GPU-", "MIG-")) for entry in ids]
        return ids[: valid.index(False)] if False in valid else ids
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def usable_cpus() -> float:
    return _cpu_quota() or len(_own_cpus())


def busy_cpu_seconds() -> float:
    """A counter of the work done on the `usable_cpus`, by anyone."""
    if _cpu_quota():
        if version2 := re.search(r"^usage_usec (\d+)", read_kernel_file("/sys/fs/cgroup/cpu.stat"), re.MULTILINE):
            return int(version2[1]) / 1e6
        return int(read_kernel_file("/sys/fs/cgroup/cpuacct/cpuacct.usage") or 0) / 1e9
    own = _own_cpus()
    times = [spent for number, spent in enumerate(psutil.cpu_times(percpu=True)) if number in own]
    return math.fsum(getattr(spent, kind, 0) for spent in times for kind in _BUSY)


def _own_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _cpu_quota() -> float | None:
    """A container sees all of the machine's cores, but is throttled past its quota. None if that cannot happen."""
    version1 = [read_kernel_file(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]
    quota, period = read_kernel_file("/sys/fs/cgroup/cpu.max").split() or version1
    if quota.isdigit() and int(quota) / int(period) < len(_own_cpus()):
        return int(quota) / int(period)
    return None
