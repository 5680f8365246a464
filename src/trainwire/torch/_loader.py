"""Feeds a DataLoader's batches to a device."""

from __future__ import annotations

import contextlib
import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader


class DeviceLoader(DataLoader[Any]):
    """Has the attributes and methods of the loader that it wraps, since on a CPU the user gets that loader itself."""

    def __init__(self, loader: DataLoader[Any], device: torch.device, prefetch: bool) -> None:
        self.wrapped = loader
        self._device = device
        self.prefetches = prefetch and device.type == "cuda"

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped" or name.startswith("__"):  # asked for while a copy is being made
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __len__(self) -> int:
        return len(self.wrapped)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.moved(self.wrapped, self.prefetches)

    def moved(self, batches: Iterable[Any], prefetch: bool) -> Iterator[Any]:
        if prefetch:
            return self._prefetched(batches)
        return (_map_tensors(batch, lambda tensor: tensor.to(self._device)) for batch in batches)

    def _prefetched(self, batches: Iterable[Any]) -> Iterator[Any]:
        copying = torch.cuda.Stream(self._device)
        ahead: list[tuple[Any, Any]] = []
        for batch in batches:
            with torch.cuda.stream(copying):
                moved = _map_tensors(batch, lambda tensor: tensor.to(self._device, non_blocking=True))
                ahead.append((moved, copying.record_event()))
            if len(ahead) > 1:
                yield self._hand_over(*ahead.pop(0))
        if ahead:
            yield self._hand_over(*ahead.pop())

    def _hand_over(self, batch: Any, copied: Any) -> Any:
        computing = torch.cuda.current_stream(self._device)
        computing.wait_event(copied)

        def claim(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(computing)  # or the allocator could reuse its memory for the next copy
            return tensor

        return _map_tensors(batch, claim)


def _map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # its batch_sizes must stay on the CPU
        data, order, inverse = _map_tensors((value.data, value.sorted_indices, value.unsorted_indices), change)
        return type(value)(data, value.batch_sizes, order, inverse)
    if isinstance(value, Mapping):
        return _like(value, {key: _map_tensors(item, change) for key, item in value.items()})
    if isinstance(value, list | tuple):
        items = [_map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items if isinstance(value, list) else tuple(items)
    return value


def _like(original: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """A batch keeps its class, such as a tokenizer's, where a copy can be changed without changing the original."""
    if isinstance(original, dict | UserDict):
        with contextlib.suppress(TypeError):
            same_kind = copy.copy(original)
            for key, item in items.items():
                same_kind[key] = item
            return same_kind
    return items
