"""Hooks that cannot fail the job, and values that are read from a device without waiting for it."""

from __future__ import annotations

import functools
import os
import sys
import threading
import traceback
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._trainwire_memory import local_part
from .._trainwire_stacks import is_users, short_name

SAMPLED = 32  # values of each tensor
_DEPTH = 3
_MOST_VALUES = 256  # of each sample of a batch


class Observer:
    """The first error of ours turns all looking off."""

    def __init__(self, send: Callable[[dict[str, Any]], None], torch: Any) -> None:
        self.is_on = True
        self.torch = torch
        self.steps = 0  # of the optimizer that has made the most
        self._send = send
        self._main = threading.main_thread().ident
        self._is_compiling = torch.compiler.is_compiling
        self._unread: deque[tuple[Any, Any, Callable[[list[float]], None]]] = deque()
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_on", False))

    def send(self, kind: str, **fields: Any) -> None:
        self._send({"kind": kind, **fields})

    def guarded(self, look: Callable[..., object], in_any_thread: bool = False) -> Callable[..., None]:
        def look_safely(*arguments: Any, **options: Any) -> None:
            # Asked first, so that a compiler traces nothing else of ours.
            if self._is_compiling() or not self.is_on or not (in_any_thread or threading.get_ident() == self._main):
                return
            cuda = self.torch.cuda
            try:
                if not (cuda.is_initialized() and cuda.is_current_stream_capturing()):
                    look(*arguments, **options)
            except Exception:
                self.is_on = False
                if os.environ.get("TRAINWIRE_DEBUG"):
                    traceback.print_exc()

        return look_safely

    def before(self, owner: Any, name: str, look: Callable[..., object]) -> None:
        """`look` gets the call's arguments. A name that this PyTorch lacks is left out."""
        if real := getattr(owner, name, None):
            look_safely = self.guarded(look)

            @functools.wraps(real)
            def look_and_call(*arguments: Any, **options: Any) -> Any:
                look_safely(*arguments, **options)
                return real(*arguments, **options)

            setattr(owner, name, look_and_call)

    def after(self, owner: Any, name: str, look: Callable[[Any, Any], object]) -> None:
        """Of a method. `look` gets its object and its result."""
        if real := getattr(owner, name, None):
            look_safely = self.guarded(look)

            @functools.wraps(real)
            def call_and_look(this: Any, *arguments: Any, **options: Any) -> Any:
                result = real(this, *arguments, **options)
                look_safely(this, result)
                return result

            setattr(owner, name, call_and_look)

    def read(self, tensors: Sequence[Any], then: Callable[[list[list[float]]], None]) -> None:
        """`then` gets the values of these flat tensors: at once from a CPU, and from a GPU at a later `collect`."""
        torch, sizes = self.torch, [len(one) for one in tensors]
        device = next((one.device for one in tensors if one.is_cuda), None)

        def split(values: list[float]) -> None:
            rest = iter(values)
            then([[next(rest) for _ in range(size)] for size in sizes])

        if device is None:
            self._unread.append((torch.cat(list(tensors)) if tensors else torch.empty(0, device="cpu"), None, split))
        else:
            with torch.cuda.device(device):
                joined = torch.cat([one.to(device, non_blocking=True) for one in tensors])
                self._unread.append(
                    (joined.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event(), split)
                )
        self.collect()

    def collect(self) -> None:
        """In their order, those that have arrived."""
        while self._unread and (self._unread[0][1] is None or self._unread[0][1].query()):
            values, _, then = self._unread.popleft()
            then(values.tolist())

    def dense(self, tensor: Any) -> Any:
        """This rank's part of it, or None for a kind that is not looked at."""
        tensor = local_part(tensor)
        is_plain = type(tensor) in (self.torch.Tensor, self.torch.nn.Parameter) and tensor.layout is self.torch.strided
        if not (is_plain and (tensor.is_cpu or tensor.is_cuda)) or tensor.is_nested or tensor.is_complex():
            return None
        return tensor.detach() if tensor.numel() else None

    def sample(self, tensor: Any) -> Any:
        """A view of a few values, spread evenly."""
        values = None if tensor is None else self.dense(tensor)
        if values is None or not values.is_floating_point() or values.element_size() < 2:
            return self.torch.empty(0, device="cpu")
        if not (values.is_contiguous() or values.is_contiguous(memory_format=self.torch.channels_last)):
            return values[(0,) * (values.ndim - 1)][:SAMPLED]
        stride = (values.numel() // SAMPLED) | 1
        return values.as_strided(((values.numel() - 1) // stride + 1,), (stride,))

    def tensors_in(self, value: Any, depth: int = _DEPTH) -> Iterator[Any]:
        if isinstance(value, self.torch.Tensor):
            if (values := self.dense(value)) is not None:
                yield values
        elif depth and isinstance(value, (list, tuple, dict)):
            for item in list(value.values() if isinstance(value, dict) else value)[:8]:
                yield from self.tensors_in(item, depth - 1)


def users_line() -> str:
    """The innermost on this thread's stack, or else the outermost library's."""
    place = ""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if is_users(frame.f_code.co_filename):
            return f"{short_name(frame.f_code.co_filename)}:{line}"
        if "-packages/" in frame.f_code.co_filename and "/torch/" not in frame.f_code.co_filename:
            place = place or f"{short_name(frame.f_code.co_filename)}:{line}"
    return place


def checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def sums_of(tensor: Any, torch: Any) -> Any:
    """Two that do not depend on the order of a batch's samples."""
    rows = tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(-1, 1)
    values = rows[:, :: (rows.shape[1] // _MOST_VALUES) | 1].to(torch.float64)
    return torch.stack([values.sum(), values.square().sum()])
