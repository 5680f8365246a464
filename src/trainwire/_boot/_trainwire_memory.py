"""Counts the memory that a job's weights, gradients and optimizers take on this rank."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Iterable
from typing import Any


def local_bytes(tensors: Iterable[Any]) -> int:
    return sum(local_part(one).numel() * one.element_size() for one in tensors)


def local_part(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def living(kind: type) -> list[Any]:
    return [one for one in gc.get_objects() if issubclass(type(one), kind)]


def optimizer_bytes(optimizer: Any) -> int:
    """What it holds, or will once it has made a step. Of a kind that is not known, only what it holds."""
    if optimizer.state:
        is_tensor = sys.modules["torch"].is_tensor
        return local_bytes(one for state in optimizer.state.values() for one in state.values() if is_tensor(one))
    optim = sys.modules["torch.optim"]
    is_adam = isinstance(optimizer, (optim.Adam, optim.AdamW))
    return sum(
        (2 if is_adam else bool(group.get("momentum")))
        * local_bytes(weight for weight in group["params"] if weight.requires_grad)
        for group in optimizer.param_groups
    )


def capacity_of(device: str, workers_on_host: int) -> int:
    """For one worker."""
    if device == "cuda":
        cuda = sys.modules["torch"].cuda
        return int(cuda.get_device_properties(cuda.current_device()).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // workers_on_host


def holdings_after(summary: str, steps_made: int) -> dict[str, Any] | None:
    """The fields of `GpuHoldings`, if this error says that a GPU's memory is full."""
    if " out of memory. Tried to allocate" not in summary:
        return None
    with contextlib.suppress(Exception):  # the job's own error matters more
        torch = sys.modules["torch"]
        optimizers = [one for one in living(torch.optim.Optimizer) if "param_groups" in vars(one)]  # not wrappers
        # By their owners, since a sharded weight is no Parameter.
        found = [one for module in living(torch.nn.Module) for one in vars(module).get("_parameters", {}).values()]
        found += [one for optimizer in optimizers for group in optimizer.param_groups for one in group["params"]]
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
        weights = list({id(one): one for one in found if one is not None and one.device.type == device}.values())
        sizes = [(optimizer_bytes(one), bool(one.state)) for one in optimizers]
        counts = [state["step"] for one in optimizers for state in list(one.state.values())[:1] if "step" in state]
        return {
            "weights": local_bytes(weights),
            "gradients": local_bytes(one.grad for one in weights if one.grad is not None),
            "trained": local_bytes(one for one in weights if one.requires_grad),
            "optimizer": sum(size for size, is_made in sizes if is_made),
            "optimizer_to_come": sum(size for size, is_made in sizes if not is_made),
            "is_sharded": any(hasattr(one, "device_mesh") or hasattr(one, "ds_numel") for one in weights),
            "step": max(map(int, counts)) if counts else None if steps_made else 0,
        }
    return None
