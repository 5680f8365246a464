"""Says what held a GPU's memory when it ran out, and the smallest change that would fit."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from trainwire._agent.protocol.events import GpuHoldings

_GIB = 1 << 30
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": _GIB}
_SIZE = r"(\d+(?:\.\d+)?) (bytes|KiB|MiB|GiB)"
_OUTSIDE_PYTORCH = 3 * _GIB // 2  # about what CUDA's context and NCCL take
_NOTICEABLE = 0.05  # of the GPU


class MemoryVerdict(NamedTuple):
    cause: str
    fix: str
    is_jobs_own: bool  # so that it will happen again


def explain_full_gpu(message: str, held: GpuHoldings) -> MemoryVerdict | None:
    """None unless the message has the figures of PyTorch's allocator."""
    asked, total = _size(message, "Tried to allocate {}"), _size(message, "total capaci?ty of {}")
    free, allocated = _size(message, "{} is free"), _size(message, "{} is allocated by PyTorch")
    unused = _size(message, "{} is reserved by PyTorch but unallocated")
    if not (asked and total):
        return None
    own = _size(message, "this process has {}") or min(allocated + unused + _OUTSIDE_PYTORCH, total - free)
    others = max(total - free - own, 0)
    state = held.weights + held.gradients + held.optimizer
    activations = max(allocated - state, 0)
    parts = {
        "weights": held.weights,
        "gradients": held.gradients,
        "optimizer state": held.optimizer,
        "activations and temporary tensors": activations,
        "fragmentation": unused,
        "CUDA and NCCL themselves": max(own - allocated - unused, 0),
        "other processes": others,
    }
    listed = sorted(((size, name) for name, size in parts.items() if size >= total / 200), reverse=True)
    cause = f"The job asked for {_gib(asked)} more, and {_gib(free)} of {_gib(total)} was free."
    if listed:
        cause += f" The rest was held by {', '.join(f'{name} ({_gib(size)})' for size, name in listed)}."
    missing, worth = max(asked - free, 0), _NOTICEABLE * total
    room = max(allocated + unused + free, 1)
    full_state = held.weights + held.trained + held.optimizer + held.optimizer_to_come
    if others >= max(missing, worth) and full_state < room + others:
        return MemoryVerdict(cause, "End the other processes on that GPU, which `nvidia-smi` lists.", False)
    if full_state >= room:
        return MemoryVerdict(cause, _less_state(held, full_state, room), True)
    if unused >= max(missing, worth):
        fix = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, which frees the fragments and changes no result."
        return MemoryVerdict(cause, fix, True)
    times = 2 ** max(math.ceil(math.log2((activations + asked) / (room - full_state))), 1)
    fix = (
        f"{_gib(room - full_state)} is left for activations, which need at least {_gib(activations + asked)}. Divide "
        f"each GPU's batch by {times} or more and accumulate as many batches, or turn on activation checkpointing."
    )
    return MemoryVerdict(cause, fix, True)


def _less_state(held: GpuHoldings, needed: int, room: int) -> str:
    text = f"No smaller batch would fit, since weights, gradients and optimizer state alone need {_gib(needed)}. "
    if held.is_sharded:
        return f"{text}Shard them over at least {needed / room:.1f} times as many GPUs, or offload them to the CPU."
    text += f"Shard them with FSDP or ZeRO-3 over at least {needed // room + 1} GPUs, or "
    return text + ("train with LoRA." if held.weights < room else "train a quantized model with QLoRA.")


def _size(message: str, pattern: str) -> int:
    found = re.search(pattern.format(_SIZE), message)
    return int(float(found[1]) * _UNITS[found[2]]) if found else 0


def _gib(size: float) -> str:
    return f"{size / _GIB:.1f} GiB" if size >= _GIB else f"{size / (1 << 20):.0f} MiB"
