"""What this host has for workers, and how much of it is in use."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import logging
import math
import os
import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from msgspec.structs import replace

from trainwire._agent.protocol.events import Usage
from trainwire._background import in_background
from trainwire._net.inventory import read_kernel_file

_BUSY = ("user", "nice", "system", "irq", "softirq")
_DEVICE_FILES = Path("/dev")
_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_ASK_S = 60
_COUNT_BY_CUDA = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""
# A large process takes seconds to die after the kernel has counted the kill.
_LOOK_BACK_S = 10
_log = logging.getLogger(__name__)
_FIRST_S = 1.0
_EVERY_S = 5.0
_RDMA = Path("/sys/class/infiniband")
# NVML's reasons for lower clocks. Its power cap is left out, since that holds back every GPU that works hard.
_THROTTLES = ((0x20 | 0x40, "too hot"), (0x80, "too little power"), (0x08, "a hardware slowdown"))
_RDMA_WORD_BYTES = 4


def visible_gpus(variables: Mapping[str, str] | None = None) -> list[str]:
    """The GPUs that a framework will find, given these further variables. It is not imported, nor is CUDA started.

    Where no driver answers, the variables are taken at their word.
    """
    environ = {**os.environ, **(variables or {})}
    is_for_rocm = _torch_has("libtorch_hip.so")
    if not is_for_rocm and (gpus := _nvidia_gpus(environ)) is not None:
        return gpus
    # A desktop's graphics show as an AMD GPU too, which is of no use without ROCm.
    present = _count_amd_gpus() if is_for_rocm or os.path.isdir(environ.get("ROCM_PATH") or "/opt/rocm") else None
    listed = environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))
    if (below := environ.get("ROCR_VISIBLE_DEVICES")) is not None:  # HIP numbers from 0 what this list leaves
        present = len(_select(below, None))
        if "HIP_VISIBLE_DEVICES" not in environ and listed == below:  # Slurm gives both the same numbers
            listed = None
    return _select(listed, present)


def count_xpus() -> int:
    """Only PyTorch can tell which of Intel's devices it uses, so a build for them is asked in a process of its own."""
    if not _torch_has("libtorch_xpu.so"):
        return 0
    return _number_from("import torch; print(torch.xpu.device_count())", os.environ)


def _nvidia_gpus(environ: Mapping[str, str]) -> list[str] | None:
    """None without NVIDIA's driver. As in PyTorch, CUDA itself decides under MIG, and where NVML cannot be asked."""
    listed = environ.get("CUDA_VISIBLE_DEVICES")
    rows = _lines_from(["nvidia-smi", "--query-gpu=index,mig.mode.current", "--format=csv,noheader"], environ)
    if rows and not any("Enabled" in row for row in rows):
        return _select(listed, len(rows))
    if (rows or (_DEVICE_FILES / "nvidiactl").exists()) and (count := _number_from(_COUNT_BY_CUDA, environ)):
        return _select(listed, None)[:count] if listed else _select(None, count)
    return _select(listed, len(rows)) if rows else None


def _count_amd_gpus() -> int | None:
    """As ROCm's runtime does: the kernel lists all, and a container or a Slurm job can open only its own."""
    if not (_DEVICE_FILES / "kfd").exists():
        return None
    count = 0
    for node in _AMD_NODES.glob("*"):
        if minor := re.search(r"^drm_render_minor ([1-9]\d*)", read_kernel_file(node / "properties"), re.MULTILINE):
            with contextlib.suppress(OSError):
                os.close(os.open(_DEVICE_FILES / "dri" / f"renderD{minor[1]}", os.O_RDWR))
                count += 1
    return count


def _select(listed: str | None, present: int | None) -> list[str]:
    """An invalid entry, such as -1, ends the list, and one that is repeated empties it."""

    def is_valid(entry: str) -> bool:
        if entry.isdecimal():
            return present is None or int(entry) < present
        return entry.startswith(("GPU-", "MIG-"))

    if listed is None:
        return [str(index) for index in range(present or 0)]
    ids = list(itertools.takewhile(is_valid, map(str.strip, listed.split(","))))
    return ids if len(set(ids)) == len(ids) else []


def _torch_has(library: str) -> bool:
    with contextlib.suppress(ValueError):  # something without a spec stands in for the module
        spec = importlib.util.find_spec("torch")
        return bool(spec and spec.origin and (Path(spec.origin).parent / "lib" / library).exists())
    return False


def _number_from(code: str, environ: Mapping[str, str]) -> int:
    lines = _lines_from([sys.executable, "-c", code], environ)
    return int(lines[-1]) if lines and lines[-1].isdecimal() else 0


def _lines_from(command: list[str], environ: Mapping[str, str]) -> list[str]:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environ, timeout=_ASK_S, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.strip().splitlines()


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


# How much memory this host has left, and whether the kernel has killed a process for lack of it.


class _CgroupFiles(NamedTuple):
    mount: Path
    limit: str
    usage: str
    kills: str
    cache_counter: str


_VERSION_1 = _CgroupFiles(
    Path("/sys/fs/cgroup/memory"),
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "memory.oom_control",
    "total_inactive_file",
)
_VERSION_2 = _CgroupFiles(Path("/sys/fs/cgroup"), "memory.max", "memory.current", "memory.events", "inactive_file")


class OomWatch:
    """Counts kills in this process's cgroup, or else on the host. Another's in the same seconds can mislead."""

    def __init__(self) -> None:
        files, folders = _own_cgroups()
        own = (folder / files.kills for folder in folders)
        self._file = next((file for file in own if "oom_kill " in read_kernel_file(file)), Path("/proc/vmstat"))
        self._counts = deque([_counter(self._file, "oom_kill")], maxlen=_LOOK_BACK_S)
        self._sampled = time.monotonic()

    def sample(self) -> None:
        if time.monotonic() - self._sampled >= 1:
            self._counts.append(_counter(self._file, "oom_kill"))
            self._sampled = time.monotonic()

    def killed_lately(self) -> bool:
        return _counter(self._file, "oom_kill") > self._counts[0]


def memory_in_use() -> tuple[int, int]:
    """Bytes used, without spare file cache, and the limit: a container's, a job's, or else the machine's."""
    machine = psutil.virtual_memory()
    used, most = machine.total - machine.available, machine.total
    files, folders = _own_cgroups()
    for folder in folders:
        limit, usage = read_kernel_file(folder / files.limit), read_kernel_file(folder / files.usage)
        if limit.isdigit() and usage.isdigit() and 0 < int(limit) <= most:
            used, most = int(usage) - _counter(folder / "memory.stat", files.cache_counter), int(limit)
    return max(used, 0), most


def _own_cgroups() -> tuple[_CgroupFiles, list[Path]]:
    """Innermost first. A container may see only the last, under another name than it has outside."""
    listed = read_kernel_file("/proc/self/cgroup")
    files, found = _VERSION_1, re.search(r"^\d+:memory:/(.*)", listed, re.MULTILINE)
    if not found:
        files, found = _VERSION_2, re.search(r"^0::/(.*)", listed, re.MULTILINE)
    own = Path(found[1] if found else "")
    return files, [files.mount / folder for folder in (own, *own.parents)]


def _counter(file: Path, name: str) -> int:
    match = re.search(rf"^{name} (\d+)", read_kernel_file(file), re.MULTILINE)
    return int(match[1]) if match else 0


# Measures a host's use of CPUs, memory, network and GPUs.


class _HostCounters(NamedTuple):
    time: float
    cpu_seconds: float
    traffic: dict[str, tuple[int, int]]  # by interface: bytes sent and received


class UsageSampler:
    """It reads in a thread, since a call to a broken GPU can hang. It never starts CUDA."""

    def __init__(self, visible_gpus: str | None) -> None:
        """`visible_gpus` is the workers' CUDA_VISIBLE_DEVICES, or None where they see all."""
        self._visible_gpus = visible_gpus
        self._last: _HostCounters | None = None
        self._due = 0.0
        self._reading: Future[Usage | None] | None = None

    def poll(self) -> Usage | None:
        """Never waits or raises. Called often, it gives a sample after a second, and then one every 5 s."""
        reading = self._reading
        if not reading and time.monotonic() >= self._due:
            self._due = time.monotonic() + (_EVERY_S if self._due else _FIRST_S)
            with contextlib.suppress(RuntimeError):  # no more threads are allowed
                self._reading = in_background(self._read)
        if not (reading and reading.done()):
            return None
        self._reading = None
        if error := reading.exception():
            _log.debug("cannot measure this host's usage", exc_info=error)
            return None
        return reading.result()

    def _read(self) -> Usage | None:
        before, now = self._last, _HostCounters(time.monotonic(), busy_cpu_seconds(), _traffic())
        self._last = now
        if not before:
            return None
        seconds, cpus = now.time - before.time, usable_cpus()
        cpus_busy = min(max(now.cpu_seconds - before.cpu_seconds, 0) / seconds, cpus)
        rates = {
            name: (max(sent - earlier[0], 0) / seconds, max(received - earlier[1], 0) / seconds)
            for name, (sent, received) in now.traffic.items()
            if (earlier := before.traffic.get(name)) and earlier != (sent, received)
        }
        return _with_gpus(Usage(cpus_busy, cpus, *memory_in_use(), rates), self._visible_gpus)


def _traffic() -> dict[str, tuple[int, int]]:
    """RDMA bypasses the kernel's counters. Its ports count as one interface, as NCCL uses them together."""
    counters = psutil.net_io_counters(pernic=True, nowrap=False)
    traffic = {name: (one.bytes_sent, one.bytes_recv) for name, one in counters.items() if name not in ("lo", "lo0")}
    if ports := list(_RDMA.glob("*/ports/*/counters")):
        sent, received = (
            _RDMA_WORD_BYTES * sum(int(read_kernel_file(port / name) or 0) for port in ports)
            for name in ("port_xmit_data", "port_rcv_data")
        )
        traffic["rdma"] = (sent, received)
    return traffic


def _with_gpus(usage: Usage, visible: str | None) -> Usage:
    if visible == "" or not (nvml := _nvml()):
        return usage
    handles = list(_handles(nvml, visible))
    busy, memory, throttled = [], [], []
    for handle in handles:
        with contextlib.suppress(nvml.NVMLError):  # a MIG instance does not say
            busy.append(nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
        with contextlib.suppress(nvml.NVMLError):
            found = nvml.nvmlDeviceGetMemoryInfo(handle)
            memory.append((found.used, found.total))
        with contextlib.suppress(nvml.NVMLError):
            reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
            if why := next((words for bits, words in _THROTTLES if reasons & bits), ""):
                throttled.append(f"GPU {nvml.nvmlDeviceGetIndex(handle)} ({why})")
    used, total = max(memory, key=lambda pair: pair[0] / max(pair[1], 1), default=(0, 0))
    gpus_busy = sum(busy) / len(busy) if busy else None
    usage = replace(usage, throttled=tuple(throttled))
    return replace(usage, gpus=len(handles), gpus_busy=gpus_busy, gpu_memory=used, gpu_memory_limit=total)


def _handles(nvml: Any, visible: str | None) -> Iterator[Any]:
    for gpu in map(str, range(nvml.nvmlDeviceGetCount())) if visible is None else map(str.strip, visible.split(",")):
        with contextlib.suppress(nvml.NVMLError):
            yield nvml.nvmlDeviceGetHandleByIndex(int(gpu)) if gpu.isdigit() else nvml.nvmlDeviceGetHandleByUUID(gpu)


@functools.cache
def _nvml() -> Any:
    """None on a host without NVIDIA's driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml
