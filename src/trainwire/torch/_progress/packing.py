"""Pickles state with its tensors apart, so that they stream between memory, files and sockets without a copy."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import torch

from trainwire.torch._progress import description
from trainwire.torch._progress.description import NeedsSecretError, TensorFields

Meshes = Mapping[Any, Any]  # the DeviceMeshes of this process, by the names of their dimensions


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


def pack(state: Any, may_pickle: bool = True) -> Packed:
    tensors: list[torch.Tensor] = []
    numbers: dict[object, int] = {}

    def number_of(tensor: torch.Tensor) -> int:
        local = local_part(tensor)
        memory = (local.data_ptr() or id(tensor), tensor.shape, local.stride(), local.dtype)  # tied weights go once
        if memory not in numbers:
            numbers[memory] = len(tensors)
            tensors.append(local)
        return numbers[memory]

    if may_pickle:
        return Packed(freeze(state, number_of), tensors)
    return Packed(description.describe(state, functools.partial(_fields_of, number_of), bytes), tensors)


def freeze(state: Any, name_of: Callable[[torch.Tensor], object] = lambda tensor: None) -> bytes:
    """Holds the values of those tensors for which `name_of` gives None."""
    file = io.BytesIO()
    _Pickler(file, name_of).dump(state)
    return file.getvalue()


def describe(state: Any) -> bytes:
    """Like `freeze`, for a reader that may take no pickle."""
    return description.describe(state, functools.partial(_fields_of, lambda tensor: None), lambda: freeze(state))


def unpack(
    skeleton: bytes, is_trusted: bool, meshes: Meshes, load: Callable[[Any, torch.Tensor], object] | None = None
) -> Any:
    """`load` is given each named tensor once, empty, with its name."""
    rebuild = functools.partial(_rebuild, {}, meshes, load)

    def unpickle(data: bytes) -> Any:
        return _Unpickler(data, rebuild).load()

    if skeleton.startswith(description.FORMAT):
        return description.build(skeleton, rebuild, unpickle if is_trusted else None)
    if not is_trusted:
        raise NeedsSecretError("a pickle")
    return unpickle(skeleton)


def _tensor(*description: Any) -> torch.Tensor:
    """Only its name is used: `_Unpickler` puts `_rebuild` in its place."""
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
        fields = _fields_of(self._name_of, value)
        return (_tensor, tuple(fields)) if fields else NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, rebuild: Callable[..., torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._rebuild = rebuild

    def find_class(self, module: str, name: str) -> Any:
        return self._rebuild if (module, name) == (__name__, _tensor.__name__) else super().find_class(module, name)


def _fields_of(name_of: Callable[[torch.Tensor], object], value: Any) -> TensorFields | None:
    """None unless it is a dense or a sharded tensor."""
    if not isinstance(value, torch.Tensor):
        return None
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    if not is_sharded(value) and not (is_plain and value.layout is torch.strided and not value.is_quantized):
        return None
    layout: Any = None
    if is_sharded(value):
        layout = (value.device_mesh.mesh_dim_names, tuple(value.placements))  # type: ignore[attr-defined]
    elif not value.is_contiguous():
        layout = torch.empty_like(value, device="meta").stride()
    name = name_of(value)
    values = bytes(bytes_of(local_part(value))) if name is None else b""
    return TensorFields(name, values, tuple(value.shape), value.dtype, value.device.type, is_sharded(value), layout)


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
