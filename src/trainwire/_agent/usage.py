"""Measures a host's use of CPUs, memory, network and GPUs."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from msgspec.structs import replace

from trainwire._agent.memory import memory_in_use
from trainwire._agent.resources import busy_cpu_seconds, usable_cpus
from trainwire._background import in_background
from trainwire._net.inventory import read_kernel_file
from trainwire._protocol.events import Usage

_log = logging.getLogger(__name__)

_FIRST_S = 1.0
_EVERY_S = 5.0
_RDMA = Path("/sys/class/infiniband")
_RDMA_WORD_BYTES = 4


class _Counters(NamedTuple):
    time: float
    cpu_seconds: float
    traffic: dict[str, tuple[int, int]]  # by interface: bytes sent and received


class UsageSampler:
    """It reads in a thread, since a call to a broken GPU can hang. It never starts CUDA."""

    def __init__(self, visible_gpus: str | None) -> None:
        """`visible_gpus` is the workers' CUDA_VISIBLE_DEVICES, or None where they see all."""
        self._visible_gpus = visible_gpus
        self._last: _Counters | None = None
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
        before, now = self._last, _Counters(time.monotonic(), busy_cpu_seconds(), _traffic())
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
    busy, memory = [], []
    for handle in handles:
        with contextlib.suppress(nvml.NVMLError):  # a MIG instance does not say
            busy.append(nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
        with contextlib.suppress(nvml.NVMLError):
            found = nvml.nvmlDeviceGetMemoryInfo(handle)
            memory.append((found.used, found.total))
    used, total = max(memory, key=lambda pair: pair[0] / max(pair[1], 1), default=(0, 0))
    gpus_busy = sum(busy) / len(busy) if busy else None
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
