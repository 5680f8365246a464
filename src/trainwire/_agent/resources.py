"""What this machine has for workers."""

from __future__ import annotations

import os
import subprocess

from trainwire._net.inventory import read_kernel_file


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
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees all of the machine's cores, but is throttled past its quota.
    version1 = [read_kernel_file(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]
    quota, period = read_kernel_file("/sys/fs/cgroup/cpu.max").split() or version1
    return min(cpus, int(quota) / int(period)) if quota.isdigit() else cpus
