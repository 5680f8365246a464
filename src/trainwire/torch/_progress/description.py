"""State as typed data, for hosts that share no secret and so must not unpickle what they send each other.

Reading it makes only the classes that are listed here, each from parts that were made in the same way.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import torch

from trainwire.torch._progress import position, state

FORMAT = b"trainwire description 1\n"
_NUMPY_TYPE = r"\A[<>|][biufcSUMm]\d+(\[\w+\])?\Z"  # none of these holds a pointer
_DTYPES = {
    str(one): one for one in vars(torch).values() if isinstance(one, torch.dtype) and not str(one).startswith("torch.q")
}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}  # of a defaultdict
_PLACEMENTS = ("Shard", "Replicate", "_StridedShard")


class NeedsSecretError(TypeError):
    def __init__(self, what: str) -> None:
        self.what = what
        super().__init__(
            f"Progress: the state holds {what}. Anything but tensors, arrays, containers, text and numbers needs "
            "TRAINWIRE_SECRET on every host."
        )


class TensorFields(NamedTuple):
    name: Any  # None: `values` has them
    values: bytes
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str
    is_sharded: bool
    layout: Any  # the mesh's names and the placements, or else the strides if they are unusual


class _Tagged(msgspec.Struct, tag=True, array_like=True):
    pass


class _Bytes(_Tagged):
    data: bytes


class _Array(_Tagged):
    dtype: Annotated[str, msgspec.Meta(pattern=_NUMPY_TYPE)]
    shape: tuple[int, ...]
    data: bytes
    is_scalar: bool


class _Tensor(_Tagged):
    name: int | None
    values: bytes
    shape: tuple[int, ...]
    dtype: str
    device: str
    strides: tuple[int, ...] | None = None
    mesh: tuple[str, ...] | None = None
    placements: list[tuple[str, dict[Literal["dim", "split_factor"], int]]] | None = None


class _Object(_Tagged):
    kind: str
    parts: list[_Node]


class _Undescribed(_Tagged):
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


def _named_tuple(kind: Any) -> _Kind:
    return _Kind(list, kind._make)


_KINDS: dict[type, _Kind] = {
    **{kind: _Kind(list, kind) for kind in (list, tuple, set, frozenset, torch.Size)},
    **{
        kind: _named_tuple(kind)
        for module in (position, state)
        for kind in vars(module).values()
        if hasattr(kind, "_make")
    },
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


def describe(whole: Any, fields_of: Callable[[Any], TensorFields | None], pickled: Callable[[], bytes]) -> bytes:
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
        return FORMAT + msgspec.msgpack.encode(node_of(whole))
    except NeedsSecretError as error:
        return FORMAT + msgspec.msgpack.encode(_Undescribed(error.what, pickled()))
    except RecursionError:
        return FORMAT + msgspec.msgpack.encode(_Undescribed("a container that holds itself", pickled()))


def build(data: bytes, make_tensor: Callable[..., torch.Tensor], unpickle: Callable[[bytes], Any] | None) -> Any:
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
        whole = msgspec.msgpack.decode(data.removeprefix(FORMAT), type=_Node | _Undescribed)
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
