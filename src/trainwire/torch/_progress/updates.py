"""Knows when an optimizer is changing the weights, keeps broken gradients from it, and can have it skip."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from trainwire._boot._trainwire_torch import nccl_backends


class Updates:
    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.count = 0
        self.made_before = 0  # up to this count, updates are skipped: the weights have them from an earlier attempt
        self.is_under_way = False
        self.collectives = Collectives()
        self.gpu_work = GpuWork()  # up to the last update
        self.lock = threading.Lock()  # whoever holds it may read the weights, unless an update is under way
        self.before_each: Callable[[], object] = lambda: None
        self._depth = 0  # a subclass's step() may call its parent's
        self._set_aside: list[tuple[dict[str, Any], Any]] = []
        self._hooks = [
            hook
            for optimizer in optimizers
            for hook in (optimizer.register_step_pre_hook(self._enter), optimizer.register_step_post_hook(self._leave))
        ]

    def forget_failed(self) -> None:
        """For a script that has caught an error in step(), and goes on."""
        self._depth, self.is_under_way = 0, False

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        closure: Any = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._begin(optimizer)
            return None

        def then_begin() -> Any:  # the closure holds the forward and backward passes, which change no weight
            loss = closure()
            if not self.is_under_way:
                self._begin(optimizer)
            return loss

        return ((args[0], then_begin, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": then_begin})

    def _begin(self, optimizer: Optimizer) -> None:
        _await_gpu()  # or Adam, which counts its steps on the CPU, could be ahead of weights that wait for a dead peer
        self.collectives.confirm()
        self.before_each()
        with self.lock:
            self.is_under_way = True
        if self.count < self.made_before:
            for group in optimizer.param_groups:
                self._set_aside.append((group, group["params"]))
                group["params"] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        while self._set_aside:
            group, weights = self._set_aside.pop()
            group["params"] = weights
        self.collectives.confirm()  # some optimizers exchange weights. If that fails, the update stays under way.
        with self.lock:
            self.count, self.is_under_way, self.gpu_work = self.count + 1, False, GpuWork()


class Collectives:
    """On NCCL, a collective that fails raises nothing. The watchdog aborts it, and the GPU goes on with its buffer.

    The watchdog notes its error first. So if the GPU has got past a collective and there is no error, it has succeeded.
    """

    def __init__(self) -> None:
        self._awaited = 0

    @property
    def can_be_confirmed(self) -> bool:
        """PyTorch shows that error from 2.7 on. Only these two modes abort."""
        mode = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", os.environ.get("NCCL_ASYNC_ERROR_HANDLING"))
        return mode not in ("1", "2") or all(hasattr(backend, "get_error") for backend in nccl_backends())

    def count(self) -> int:
        return sum(backend._get_sequence_number_for_group() for backend in nccl_backends())

    def confirm(self) -> None:
        """Raises unless all those have succeeded whose results this rank may have used."""
        if (count := self.count()) != self._awaited:
            _await_gpu()
            self._awaited = count
        for backend in nccl_backends():
            if hasattr(backend, "get_error") and (error := backend.get_error().name) != "SUCCESS":
                raise RuntimeError(f"Progress: the NCCL communicator was aborted ({error}), so this step is not kept.")


def _await_gpu() -> None:
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()


class GpuWork:
    """What the main thread has asked of its GPU up to now."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None
        self._device = torch.cuda.current_device() if self._event else None

    @contextlib.contextmanager
    def then_beside_training(self) -> Iterator[None]:
        """For another thread. It copies on a stream of its own, since the main one may wait for a dead peer."""
        if self._event is None:
            yield
            return
        self._event.synchronize()
        with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.Stream()):
            yield
