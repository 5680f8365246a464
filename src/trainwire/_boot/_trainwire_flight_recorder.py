"""Reads the collectives that PyTorch's flight recorders hold. All of this is private to PyTorch."""

from __future__ import annotations

import contextlib
import math
import pickle
import re
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ._trainwire_hooks import when_imported
from ._trainwire_stacks import StackFrame, stack_frame

# Gloo's recorder came with PyTorch 2.8. NCCL has one of its own.
_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")
_KEPT = 32  # calls of each group, on either side of its first unfinished one
_OWN_GROUP = "trainwire-hosts"
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_DTYPES = {
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
}
_UNUSED = re.compile(r"did not receive grad for rank \d+: ([\d ]+)")


def read_status() -> list[bytes]:
    """Differs whenever a collective has begun or ended. It takes a tenth of a millisecond."""
    return [dump(False, False, False) for dump in _dumps()]


def read_groups() -> list[dict[str, Any]]:
    """Every group of this rank, as `records.Group` describes it, but that each call holds its own `frames`."""
    live = _live_groups()
    entries = defaultdict(list)
    with _without_importing_inductor():
        for dump in _dumps():
            for entry in pickle.loads(dump(True, True, False)).get("entries", ()):
                entries[(*entry["process_group"], entry["profiling_name"].partition(":")[0])].append(entry)
    groups = []
    for (name, description, backend), own in entries.items():
        if _OWN_GROUP not in (name, description):
            # A name is given out again after `destroy_process_group`.
            calls = _calls([entry for entry in own if entry["pg_id"] == own[-1]["pg_id"]], live.get(name, []))
            group = {"name": name, "description": description, "backend": backend, "calls": calls}
            groups.append({**group, "has_transfers": any(entry["is_p2p"] for entry in own)})
    groups += [{"name": name} for name in live.keys() - {group["name"] for group in groups}]
    return [{**group, "ranks": _spans(live.get(group["name"], []))} for group in groups]


def _dumps() -> list[Any]:
    bindings = sys.modules["torch._C._distributed_c10d"]
    return [getattr(bindings, name) for name in _DUMPS if hasattr(bindings, name)]


def _live_groups() -> dict[str, list[int]]:
    """The members of each, in the order of their ranks in it."""
    world = sys.modules["torch.distributed.distributed_c10d"]._world
    return {name: list(world.pg_group_ranks.get(group, ())) for group, name in list(world.pg_names.items())}


@contextlib.contextmanager
def _without_importing_inductor() -> Iterator[None]:
    """To name frames, PyTorch looks at `torch._inductor`, which would import it, and that takes seconds."""
    torch: Any = sys.modules["torch"]
    import_lazily, reader = torch.__getattr__, threading.get_ident()

    def refuse_reader(name: str) -> Any:
        if threading.get_ident() == reader:
            raise AttributeError(name)
        return import_lazily(name)

    torch.__getattr__ = refuse_reader
    try:
        yield
    finally:
        torch.__getattr__ = import_lazily


def _calls(entries: list[dict[str, Any]], members: list[int]) -> list[dict[str, Any]]:
    """NCCL records each part of a coalesced call, and then the whole. Only the whole ever ends."""
    by_number, transfers, batch = {}, [], []
    for entry in entries:
        if _TRANSFER.search(entry["profiling_name"]):
            batch.append(entry)
            continue
        is_whole_batch = bool(batch) and entry["profiling_name"].endswith(":coalesced")
        if not is_whole_batch:
            by_number[entry["collective_seq_id"]] = entry
        if not (is_whole_batch and _is_done(entry)):
            transfers += batch
        batch = []
    collectives = list(by_number.values())
    first_open = next((index for index, entry in enumerate(collectives) if not _is_done(entry)), len(collectives))
    calls = [_call(entry) for entry in collectives[max(0, first_open - _KEPT) : first_open + _KEPT]]
    for entry in [entry for entry in (*transfers, *batch) if not _is_done(entry)][:_KEPT]:
        if (found := _TRANSFER.search(entry["profiling_name"])) and members:
            calls.append({**_call(entry), "op": found[1], "peer": members[int(found[2])]})
    return calls


def _is_done(entry: dict[str, Any]) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")


def _call(entry: dict[str, Any]) -> dict[str, Any]:
    op = re.sub(r"^_|^all_reduce_(?=barrier)|_base$|_oop$", "", entry["profiling_name"].partition(":")[2])
    call = {"op": op, "number": entry["collective_seq_id"], "time_ns": entry["time_created_ns"]}
    side = "output" if op == "scatter" else "input"  # only the root of a scatter has an input
    shapes, dtypes = entry[f"{side}_sizes"], entry.get(f"{side}_dtypes")
    if shapes and dtypes and op != "barrier":
        dtype, width = _DTYPES.get(dtypes[0], (dtypes[0].lower(), 1))
        call.update(dtype=dtype, shape=shapes[0], size=width * sum(map(math.prod, shapes)))
    return {**call, "is_done": _is_done(entry), "frames": _frames(entry)}


def _frames(entry: dict[str, Any]) -> list[StackFrame]:
    return [stack_frame(frame["filename"], frame["line"], frame["name"]) for frame in entry["frames"][::-1]]


def _spans(ranks: list[int]) -> list[tuple[int, int, int]]:
    """As ranges, so that a group of thousands takes three numbers."""
    ranks = sorted(ranks)
    if len(ranks) > 1 and ranks == list(whole := range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])):
        return [(whole.start, whole.stop, whole.step)]
    return [(rank, rank + 1, 1) for rank in ranks]


# What no flight recorder holds: Gloo's sends and receives, the sums of our DDP hook, and DDP's unused parameters.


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
