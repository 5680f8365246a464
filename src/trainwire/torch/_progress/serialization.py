"""Turns state into bytes with its tensors apart, so that they stream between memory, files and sockets without a copy.

The rest is a pickle. Hosts that share no secret must not unpickle what they send each other, so there it is a typed
description: reading one makes only the classes that `_KINDS` lists, each from parts that were made in the same way.
"""

from __future__ import annotations

import collections
import functools
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import cloudpickle
import msgspec
import torch

from trainwire._run.storage.pickles import present_place
from trainwire.torch._progress.state import Bookmark, LastUpdate, LoopPosition, Origin, TrainingState

Meshes = Mapping[Any, Any]  # the DeviceMeshes of this process, by the names of their dimensions

DESCRIPTION_FORMAT = b"trainwire description 1\n"
_NUMPY_TYPE = r"\A[<>|][biufcSUMm]\d+(\[\w+\])?\Z"  # none of these holds a pointer
_DTYPES = {
    str(one): one for one in vars(torch).values() if isinstance(one, torch.dtype) and not str(one).startswith("torch.q")
}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}  # of a defaultdict
_PLACEMENTS = ("Shard", "Replicate", "_StridedShard")


class PackedState(NamedTuple):
    skeleton: bytes
    tensors: list[torch.Tensor]  # the state's own, in the order in which `unpack` asks for them


class TensorFields(NamedTuple):
    name: Any  # None: `values` has them
    values: bytes
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str
    is_sharded: bool
    layout: Any  # the mesh's names and the placements, or else the strides if they are unusual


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


def pack(state: Any, may_pickle: bool = True) -> PackedState:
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
        return PackedState(freeze(state, number_of), tensors)
    return PackedState(encode_description(state, functools.partial(_fields_of, number_of), bytes), tensors)


def freeze(state: Any, name_of: Callable[[torch.Tensor], object] = lambda tensor: None) -> bytes:
    """Holds the values of those tensors for which `name_of` gives None."""
    file = io.BytesIO()
    _TensorPickler(file, name_of).dump(state)
    return file.getvalue()


def describe(state: Any) -> bytes:
    """Like `freeze`, for a reader that may take no pickle."""
    return encode_description(state, functools.partial(_fields_of, lambda tensor: None), lambda: freeze(state))


def unpack(
    skeleton: bytes, is_trusted: bool, meshes: Meshes, load: Callable[[Any, torch.Tensor], object] | None = None
) -> Any:
    """`load` is given each named tensor once, empty, with its name."""
    rebuild = functools.partial(_rebuild, {}, meshes, load)

    def unpickle(data: bytes) -> Any:
        return _TensorUnpickler(data, rebuild).load()

    if skeleton.startswith(DESCRIPTION_FORMAT):
        return decode_description(skeleton, rebuild, unpickle if is_trusted else None)
    if not is_trusted:
        raise NeedsSecretError("a pickle")
    return unpickle(skeleton)


def _tensor(*description: Any) -> torch.Tensor:
    """Only its name is used: `_TensorUnpickler` puts `_rebuild` in its place."""
    raise pickle.UnpicklingError("Only trainwire.torch.Progress can read this.")


class _TensorPickler(cloudpickle.Pickler):  # type: ignore[misc]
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


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, rebuild: Callable[..., torch.Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._rebuild = rebuild

    def find_class(self, module: str, name: str) -> Any:
        place = present_place(module, name)
        return self._rebuild if place == (__name__, _tensor.__name__) else super().find_class(*place)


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
    if was_sharded and (placed := _placed_now(meshes, *layout)):
        from torch.distributed.tensor import empty

        tensor = empty(shape, dtype=dtype, device_mesh=placed[0], placements=placed[1])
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


def _placed_now(meshes: Meshes, names: Any, placements: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]] | None:
    """The mesh and the placements. FSDP2's mesh may have gained or lost replicas since, as by --shard-within-host."""
    if names in meshes:
        return meshes[names], placements
    if len(meshes) != 1 or not all(one.is_replicate() for one in placements[:-1]):
        return None
    from torch.distributed.tensor import Replicate

    (mesh,) = meshes.values()
    return mesh, (*[Replicate()] * (mesh.ndim - 1), placements[-1])


class NeedsSecretError(TypeError):
    def __init__(self, what: str) -> None:
        self.what = what
        super().__init__(
            f"Progress: the state holds {what}. Anything but tensors, arrays, containers, text and numbers needs "
            "TRAINWIRE_SECRET on every host."
        )


class _TaggedNode(msgspec.Struct, tag=True, array_like=True):
    pass


class _Bytes(_TaggedNode):
    data: bytes


class _Array(_TaggedNode):
    dtype: Annotated[str, msgspec.Meta(pattern=_NUMPY_TYPE)]
    shape: tuple[int, ...]
    data: bytes
    is_scalar: bool


class _Tensor(_TaggedNode):
    name: int | None
    values: bytes
    shape: tuple[int, ...]
    dtype: str
    device: str
    strides: tuple[int, ...] | None = None
    mesh: tuple[str, ...] | None = None
    placements: list[tuple[str, dict[Literal["dim", "split_factor"], int]]] | None = None


class _Object(_TaggedNode):
    kind: str
    parts: list[_Node]


class _Undescribed(_TaggedNode):
    """In place of the whole."""

    what: str
    pickled: bytes


_Node = bool | int | float | str | _Bytes | _Array | _Tensor | _Object | None


class _Kind(NamedTuple):
    take_apart: Callable[[Any], Any]
    put_together: Callable[[list[Any]], Any]


def _flat(mapping: Any) -> list[Any]:
    return [part for item in mapping.items() for part in item]


def _paired(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _ordered(parts: list[Any]) -> Any:
    made: Any = collections.OrderedDict(_paired(parts[1:]))
    if parts[0] is not None:
        made._metadata = parts[0]  # a state_dict() has its modules' versions there
    return made


def _factory_name(value: Any) -> str | None:
    if value.default_factory not in (None, *_FACTORIES.values()):
        raise NeedsSecretError(f"a defaultdict of {value.default_factory}")
    return value.default_factory.__name__ if value.default_factory else None


_KINDS: dict[type, _Kind] = {
    **{kind: _Kind(list, kind) for kind in (list, tuple, set, frozenset, torch.Size)},
    **{kind: _Kind(list, kind._make) for kind in (LoopPosition, Bookmark, LastUpdate, Origin, TrainingState)},
    dict: _Kind(_flat, _paired),
    collections.OrderedDict: _Kind(lambda value: [getattr(value, "_metadata", None), *_flat(value)], _ordered),
    collections.Counter: _Kind(_flat, lambda parts: collections.Counter(_paired(parts))),
    collections.defaultdict: _Kind(
        lambda value: [_factory_name(value), *_flat(value)],
        lambda parts: collections.defaultdict(_FACTORIES.get(parts[0]), _paired(parts[1:])),
    ),
    collections.deque: _Kind(
        lambda value: [value.maxlen, *value], lambda parts: collections.deque(parts[1:], parts[0])
    ),
    int: _Kind(lambda value: [hex(value)], lambda parts: int(parts[0], 16)),  # one that MessagePack cannot hold
    str: _Kind(
        lambda value: [value.encode(errors="surrogatepass")], lambda parts: str(parts[0], errors="surrogatepass")
    ),
    bytearray: _Kind(lambda value: [bytes(value)], lambda parts: bytearray(memoryview(parts[0]))),
    complex: _Kind(lambda value: [value.real, value.imag], lambda parts: complex(*parts)),
    range: _Kind(lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    slice: _Kind(lambda value: [value.start, value.stop, value.step], lambda parts: slice(*parts)),
    torch.dtype: _Kind(lambda value: [str(value)], lambda parts: _DTYPES[parts[0]]),
    torch.device: _Kind(lambda value: [str(value)], lambda parts: torch.device(*parts)),
}
_KINDS_BY_NAME = {kind.__name__: one for kind, one in _KINDS.items()}


def encode_description(
    whole: Any, fields_of: Callable[[Any], TensorFields | None], pickled: Callable[[], bytes]
) -> bytes:
    """What has no description is no error until somebody reads it. `pickled` is for a reader that trusts it."""
    import numpy as np  # not at the top, since PyTorch runs without it

    def node_of(value: Any) -> _Node:
        kind = type(value)
        is_small = kind is int and value.bit_length() < 64
        if value is None or kind in (bool, float) or is_small or (kind is str and value.isascii()):
            return value  # type: ignore[no-any-return]
        if kind is bytes:
            return _Bytes(value)
        if kind in _KINDS:
            return _Object(kind.__name__, [node_of(part) for part in _KINDS[kind].take_apart(value)])
        if kind is np.ndarray or isinstance(value, np.generic):
            return _array_node(np.asarray(value), is_scalar=kind is not np.ndarray)
        if fields := fields_of(value):
            return _tensor_node(fields)
        raise NeedsSecretError(f"a {kind.__module__}.{kind.__qualname__}")

    try:
        return DESCRIPTION_FORMAT + msgspec.msgpack.encode(node_of(whole))
    except NeedsSecretError as error:
        return DESCRIPTION_FORMAT + msgspec.msgpack.encode(_Undescribed(error.what, pickled()))
    except RecursionError:
        return DESCRIPTION_FORMAT + msgspec.msgpack.encode(_Undescribed("a container that holds itself", pickled()))


def decode_description(
    data: bytes, make_tensor: Callable[..., torch.Tensor], unpickle: Callable[[bytes], Any] | None
) -> Any:
    """Raises ValueError if `data` is no description."""
    import numpy as np

    def value_of(node: _Node) -> Any:
        match node:
            case _Bytes():
                return node.data
            case _Object():
                return _KINDS_BY_NAME[node.kind].put_together([value_of(part) for part in node.parts])
            case _Array():
                array = np.frombuffer(node.data, node.dtype).reshape(node.shape).copy()
                return array[()] if node.is_scalar else array
            case _Tensor():
                return make_tensor(*_tensor_fields(node))
        return node

    try:
        whole = msgspec.msgpack.decode(data.removeprefix(DESCRIPTION_FORMAT), type=_Node | _Undescribed)
        if not isinstance(whole, _Undescribed):
            return value_of(whole)
    except (msgspec.DecodeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"Progress: the description of the state is malformed: {error!r}") from None
    if not unpickle:
        raise NeedsSecretError(whole.what)
    return unpickle(whole.pickled)


def _array_node(array: Any, is_scalar: bool) -> _Array:
    if array.dtype.kind not in "biufcSUMm":
        raise NeedsSecretError(f"a NumPy array of {array.dtype}")
    return _Array(array.dtype.str, array.shape, array.tobytes(), is_scalar)


def _tensor_node(fields: TensorFields) -> _Tensor:
    node = _Tensor(fields.name, fields.values, fields.shape, str(fields.dtype), fields.device)
    if not fields.is_sharded:
        node.strides = fields.layout
        return node
    node.mesh, node.placements = fields.layout[0], []
    for placement in fields.layout[1]:
        if (kind := type(placement).__name__) not in _PLACEMENTS:
            raise NeedsSecretError(f"a tensor that is placed as {placement}")
        settings: Any = {name: getattr(placement, name) for name in ("dim", "split_factor") if hasattr(placement, name)}
        node.placements.append((kind, settings))
    return node


def _tensor_fields(node: _Tensor) -> TensorFields:
    layout: Any = node.strides
    if node.placements is not None:
        from torch.distributed.tensor import placement_types

        kinds = {name: getattr(placement_types, name) for name in _PLACEMENTS}
        layout = (node.mesh, tuple(kinds[kind](**settings) for kind, settings in node.placements))
    is_sharded = node.placements is not None
    return TensorFields(node.name, node.values, node.shape, _DTYPES[node.dtype], node.device, is_sharded, layout)
