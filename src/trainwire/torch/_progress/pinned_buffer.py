"""Brings tensors from a GPU through one buffer of pinned memory, which is several times as fast as without."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterable, Iterator

import torch

from trainwire.torch._progress.serialization import bytes_of

_BYTES = 32 << 20


class PinnedBuffer:
    def __init__(self) -> None:
        """It is made now, since pinning memory may wait for the GPU, which after a fault waits for a dead peer."""
        is_on_gpu = torch.cuda.is_initialized()
        self._buffer = torch.empty(_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True) if is_on_gpu else None
        self._lock = threading.Lock()

    def pieces_of(self, tensors: Iterable[torch.Tensor]) -> Generator[memoryview, None, None]:
        """Each holds only until the next is asked for. The copies go on the calling thread's stream."""
        for tensor in tensors:
            if self._buffer is not None and tensor.is_cuda and tensor.is_contiguous():
                yield from self._through_buffer(tensor, self._buffer)
            elif tensor.numel():
                yield bytes_of(tensor)

    def _through_buffer(self, tensor: torch.Tensor, buffer: torch.Tensor) -> Iterator[memoryview]:
        values = tensor.view(-1).view(torch.uint8)
        with self._lock:
            for start in range(0, len(values), len(buffer)):
                piece = values[start : start + len(buffer)]
                yield bytes_of(buffer[: len(piece)].copy_(piece))
