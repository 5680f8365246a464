"""Pickles state with its tensors apart, so that they stream between memory, files and sockets without a copy."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import torch

Meshes = Mapping[Any, Any]  # the DeviceMeshes of this process, by the names of their dimensions

# All that a pickle may name if it comes from hosts that share no secret.
_HARMLESS = {
    "builtins": {"set", "frozenset", "complex", "range", "slice", "bytearray", "int", "float", "list", "dict"},
    "collections": {"OrderedDict", "defaultdict", "Counter", "deque"},
    "numpy": {"dtype", "ndarray"},
    "numpy.core.multiarray": {"scalar", "_reconstruct"},
    "numpy._core.multiarray": {"scalar", "_reconstruct"},
    "numpy.core.numeric": {"_frombuffer"},
    "numpy._core.numeric": {"_frombuffer"},
    "torch": {"Size", "device", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.distributed.tensor.placement_types": {"Shard", "Replicate", "_StridedShard"},
    "trainwire.torch._progress.position": {"Position"},
    "trainwire.torch._progress.state": {"State", "Mark", "Updated"},
}


class Packed(NamedTuple):
    skeleton: bytes
    tensors: list[torch.Tensor]  # the state's own, in the order in which `unpack` asks for them


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return local


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The tensor's own memory, if that is in one piece on the CPU."""
    return memoryview(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]


def fill(tensor: torch.Tensor, read_into: Callable[[memoryview], object]) -> None:
    is_direct = tensor.device.type == "cpu" and tensor.is_contiguous()
    target = tensor if is_direct else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if target.numel():
        read_into(bytes_of(target))
    if not is_direct:
        tensor.copy_(target)


def pack(state: Any) -> Packed:
    tensors: list[torch.Tensor] = []
    numbers: dict[object, int] = {}

    def number_of(tensor: torch.Tensor) -> int:
        local = local_part(tensor)
        memory = (local.data_ptr() or id(tensor), tensor.shape, local.stride(), local.dtype)  # tied weights go once
        if memory not in numbers:
            numbers[memory] = len(tensors)
            tensors.append(local)
        return numbers[memory]

    return Packed(freeze(state, number_of), tensors)


def freeze(state: Any, name_of: Callable[[torch.Tensor], object] = lambda tensor: None) -> bytes:
    """Holds the values of those tensors for which `name_of` gives None."""
    file = io.BytesIO()
    _Pickler(file, name_of).dump(state)
    return file.getvalue()


def unpack(
    skeleton: bytes, is_trusted: bool, meshes: Meshes, load: Callable[[Any, torch.Tensor], object] | None = None
) -> Any:
    """`load` is given each named tensor once, empty, with its name."""
    return _Unpickler(skeleton, is_trusted, meshes, load).load()


def _tensor(*description: Any) -> torch.Tensor:
    """Only its name is used: `_Unpickler` puts a method in its place."""
    raise pickle.UnpicklingError("Only trainwire.torch.Progress can read this.")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, name_of: Callable[[torch.Tensor], object]) -> None:
        super().__init__(file)
        self._name_of = name_of

    def reducer_override(self, value: Any) -> Any:
        if value is _tensor:
            return NotImplemented
        if not isinstance(value, torch.Tensor):
            return super().reducer_override(value)
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
        if not is_sharded(value) and not (is_plain and value.layout is torch.strided and not value.is_quantized):
            return NotImplemented
        layout: Any = None
        if is_sharded(value):
            layout = (value.device_mesh.mesh_dim_names, tuple(value.placements))  # type: ignore[attr-defined]
        elif not value.is_contiguous():
            layout = torch.empty_like(value, device="meta").stride()
        name = self._name_of(value)
        values = bytes(bytes_of(local_part(value))) if name is None else b""
        return _tensor, (name, values, tuple(value.shape), value.dtype, value.device.type, is_sharded(value), layout)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, is_trusted: bool, meshes: Meshes, load: Callable[..., object] | None) -> None:
        super().__init__(io.BytesIO(data))
        self._is_trusted = is_trusted
        # Not a bound method: the unpickler would then be in a cycle, and keep the tensors until a collection.
        self._rebuild = functools.partial(_rebuild, {}, meshes, load)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _tensor.__name__):
            return self._rebuild
        if not self._is_trusted and name not in _HARMLESS.get(module, ()):
            raise pickle.UnpicklingError(
                f"Progress: the state holds a {module}.{name}. Anything but tensors, arrays, containers, text and "
                "numbers needs TRAINWIRE_SECRET on every host."
            )
        return super().find_class(module, name)


def _rebuild(
    named: dict[Any, torch.Tensor],
    meshes: Meshes,
    load: Any,
    name: Any,
    values: bytes,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: str,
    was_sharded: bool,
    layout: Any,
) -> torch.Tensor:
    if name in named:
        return named[name]
    if device == "cuda" and not torch.cuda.is_available():
        device = "cpu"
    tensor: torch.Tensor
    if was_sharded and layout[0] in meshes:
        from torch.distributed.tensor import empty

        tensor = empty(shape, dtype=dtype, device_mesh=meshes[layout[0]], placements=layout[1])
    elif layout and not was_sharded:
        tensor = torch.empty_strided(shape, layout, dtype=dtype, device=device)
    else:
        tensor = torch.empty(shape, dtype=dtype, device=device)
    if name is None:
        fill(local_part(tensor), io.BytesIO(values).readinto)
    else:
        load(name, tensor)
        named[name] = tensor
    return tensor
