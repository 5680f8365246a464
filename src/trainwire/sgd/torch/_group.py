"""Workers that live between calls, joined in a process group."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trainwire import WorkerGroup
from trainwire._control.pickling import pack
from trainwire._control.policy import Fault
from trainwire._worker.specs import Framework, WorkerSpec
from trainwire.torch import TorchConfig
from trainwire.torch._framework import Torch


@dataclass(frozen=True)
class _TorchAfterHook(Torch):
    """Hooks set variables that NCCL reads once, so they run before the group is made."""

    hook: bytes = b""

    def connect(self, spec: WorkerSpec, store_fd: int | None) -> None:
        if hook := pickle.loads(self.hook):
            hook()
        super().connect(spec, store_fd)


def lost_a_worker(fault: Fault) -> bool:
    """Ray notices a lost host long after its peers do, so their broken connections may be all that there is."""
    if fault.kind == "raised":
        return all(map(Torch().blames_peer, fault.error.worker_failures.values()))
    return fault.kind != "hang"


class TorchGroup(WorkerGroup):
    def __init__(self, config: TorchConfig, hook: Callable[[], Any] | None, **scaling: Any) -> None:
        self.lost_a_worker = False  # as opposed to an error in the user's code, which would only come again
        self._torch = _TorchAfterHook(config.backend, config.timeout_s, hook=pack(hook))
        super().__init__(**scaling)

    def _framework(self) -> Framework:
        return self._torch

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        with super()._ending_on_error():
            try:
                yield
            except Fault as fault:
                self.lost_a_worker = lost_a_worker(fault)
                raise
