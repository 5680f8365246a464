"""What no flight recorder holds: Gloo's sends and receives, the sums of our DDP hook, and DDP's unused parameters."""

from __future__ import annotations

import re
import sys
import weakref
from types import FrameType
from typing import Any

from ._trainwire_hooks import when_imported

_UNUSED = re.compile(r"did not receive grad for rank \d+: ([\d ]+)")


def read_transfer(frame: FrameType) -> dict[str, Any] | None:
    """The `send` or `recv` that the innermost `frame` waits in, if it names its peer."""
    op = frame.f_code.co_name
    if op not in ("send", "recv") or not frame.f_code.co_filename.endswith("/distributed_c10d.py"):
        return None
    given, dist = frame.f_locals, sys.modules["torch.distributed"]
    end = "dst" if op == "send" else "src"
    peer = given.get(end)
    if peer is None and given.get(f"group_{end}") is not None:
        peer = dist.get_global_rank(given["group"] or dist.group.WORLD, given[f"group_{end}"])
    if peer is None:
        return None
    tensor = given["tensor"]
    dtype, shape = str(tensor.dtype).rpartition(".")[2], list(tensor.shape)
    return {"op": op, "peer": int(peer), "tag": int(given["tag"]), "dtype": dtype, "shape": shape}


def read_gradient_sums() -> list[dict[str, Any]]:
    """As a group of their own, or none."""
    sums = list(getattr(sys.modules.get("_trainwire_ddp"), "recent", ()))
    calls = [
        {
            "number": one.number,
            "op": "all_reduce",
            "is_done": one.is_done,
            "time_ns": one.time_ns,
            "dtype": one.dtype,
            "shape": [one.numel],
            "size": one.numel,
            "caller": "DDP",
        }
        for one in sums
    ]
    return [{"name": "trainwire-ddp", "backend": "gloo", "calls": calls}] if calls else []


class DdpModels:
    """Hears of each DDP model as it is made."""

    def __init__(self) -> None:
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        when_imported("torch.nn.parallel.distributed", self._listen)

    def unused_parameters(self) -> list[str]:
        """Those that the last backward pass left without a gradient. Inside DDP or a backward pass, it could block."""
        for model in list(self._models):
            try:
                model.reducer._check_reducer_finalized()
            except AttributeError:  # it is still being made
                continue
            except RuntimeError as error:
                if found := _UNUSED.search(str(error)):
                    names = [
                        name
                        for name, parameter in model.module.named_parameters()
                        if parameter.requires_grad and name not in model.parameters_to_ignore
                    ]
                    return [names[index] for index in sorted(map(int, found[1].split()))]
        return []

    def _listen(self, ddp: Any) -> None:
        def hear(parent: object, _name: str, _child: object) -> None:
            if isinstance(parent, ddp.DistributedDataParallel):
                self._models.add(parent)

        sys.modules["torch.nn.modules.module"].register_module_module_registration_hook(hear)
