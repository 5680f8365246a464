"""How many workers a host's devices call for, which GPUs each gets, and how it numbers them."""

from __future__ import annotations

from collections.abc import Sequence

from trainwire._placement.model import Resources


def workers_on_host(word: str, gpus: int, cpus: float) -> int:
    """As torchrun reads --nproc-per-node. Without that, there is one for each GPU."""
    if word.isdecimal() and int(word):
        return int(word)
    if word not in ("", "gpu", "cpu", "auto"):
        raise ValueError(f"--nproc-per-node is {word!r}, not a number from 1, gpu, cpu or auto.")
    if word == "gpu" and not gpus:
        raise ValueError("--nproc-per-node is gpu, but a host has no GPU.")
    return max(1, int(cpus) if word == "cpu" or (word == "auto" and not gpus) else gpus)


def gpus_for(bundles: Sequence[Resources], gpus: Sequence[str]) -> list[tuple[str, ...]]:
    """For each of a host's bundles. Those of the workers come first, and are alike."""
    each = bundles[0].get("GPU")
    return (share_out(gpus, bundles.count(bundles[0]), each) if each else None) or [()] * len(bundles)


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
