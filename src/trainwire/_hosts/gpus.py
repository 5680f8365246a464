"""Which GPUs each worker gets, and how it numbers them."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence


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


def share_out(gpus: Sequence[str], workers: int, each: float) -> list[tuple[str, ...]] | None:
    """None if there are too few. Fractions fill one GPU before the next, as on Ray."""
    if each >= 1:
        slices = [slice(worker * int(each), (worker + 1) * int(each)) for worker in range(workers)]
    else:
        per_gpu = int(1 / each + 1e-9)
        slices = [slice(worker // per_gpu, worker // per_gpu + 1) for worker in range(workers)]
    return [tuple(gpus[part]) for part in slices] if slices[-1].stop <= len(gpus) else None


def number_devices(gpus_by_worker: Sequence[Sequence[str]]) -> tuple[list[str], list[tuple[int, ...]]]:
    """A host's CUDA_VISIBLE_DEVICES, and each worker's indices into it.

    Workers see each other's GPUs, because NCCL needs that for its direct paths.
    """
    visible = list(dict.fromkeys(gpu for gpus in gpus_by_worker for gpu in gpus))
    return visible, [tuple(map(visible.index, gpus)) for gpus in gpus_by_worker]
