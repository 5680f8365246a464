"""A model's buffers, such as BatchNorm's statistics. A forward pass changes them, and differently on each rank."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from trainwire.torch._progress.packing import bytes_of, fill, is_sharded

_LARGE_BYTES = 1 << 16


class Buffers:
    """`read` gives a byte for each buffer that says whether it is there, and then their values."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._places: list[tuple[dict[str, Any], str]] = []
        for module in modules:
            saved = module.state_dict().keys()
            for name, buffer in module.named_buffers():
                if name in saved and not is_sharded(buffer):
                    owner, _, own_name = name.rpartition(".")
                    self._places.append((module.get_submodule(owner)._buffers, own_name))
        self.are_on_cpu = all(buffer.device.type == "cpu" for buffer in self._all())
        self._is_there = bytes([1] * len(self._places))
        self._unproven: dict[int, torch.Tensor] = {}
        self._read_places = self._places
        self._addresses: list[int] = []
        self._views: list[memoryview] = []

    def __bool__(self) -> bool:
        return any(self._is_there)

    def look_for_constants(self) -> None:
        self._unproven = {index: one.clone() for index, one in enumerate(self._all()) if one.nbytes > _LARGE_BYTES}

    def leave_constants_out(self) -> None:
        """Large buffers that a step has not changed, such as attention masks, are not worth copying at each."""
        if self._unproven:
            buffers = self._all()
            constant = {index for index, before in self._unproven.items() if torch.equal(before, buffers[index])}
            self._is_there, self._unproven = bytes(index not in constant for index in range(len(buffers))), {}
            self._read_places = list(itertools.compress(self._places, self._is_there))

    def read(self) -> bytes:
        return self.copy()()

    def copy(self) -> Callable[[], bytes]:
        """Returns what reads them as they are now. Only that waits for a GPU."""
        buffers, is_there = [owner[name] for owner, name in self._read_places], self._is_there
        if not buffers:
            return bytes
        if not self.are_on_cpu:
            joined = torch.cat([one.detach().reshape(-1).view(torch.uint8).to(buffers[0].device) for one in buffers])
            return lambda: is_there + bytes_of(joined)
        if (addresses := [buffer.data_ptr() for buffer in buffers]) != self._addresses:
            self._views = [bytes_of(buffer.detach()) for buffer in buffers]
            self._addresses = addresses if all(buffer.is_contiguous() for buffer in buffers) else []
        data = b"".join([is_there, *self._views])
        return lambda: data

    def load(self, data: bytes) -> None:
        """Buffers that have changed their size since are left as they are."""
        stream = io.BytesIO(data)
        buffers = [one for one, is_there in zip(self._all(), stream.read(len(self._places)), strict=False) if is_there]
        if len(data) == len(self._places) + sum(buffer.nbytes for buffer in buffers):
            for buffer in buffers:
                fill(buffer.detach(), stream.readinto)

    def _all(self) -> list[torch.Tensor]:
        return [owner[name] for owner, name in self._places]
