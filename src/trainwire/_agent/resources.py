"""What this machine has for workers."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import math
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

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
