"""Workers that live between calls, joined in a process group."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainwire import WorkerGroup
from trainwire._agent.worker.specs import Framework, WorkerSpec
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire._supervisor.pickling import pack
from trainwire.torch import TorchConfig
from trainwire.torch._trainer import Torch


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
        return all(map(Torch().blames_peer, getattr(fault.error, "worker_failures", {}).values()))
    return fault.kind not in ("hang", "fatal")


class TorchGroup(WorkerGroup):
    def __init__(self, config: TorchConfig, hook: Callable[[], Any] | None, **scaling: Any) -> None:
        self._torch = _TorchAfterHook(config.backend, config.timeout_s, hook=pack(hook))
        super().__init__(**scaling)

    def _framework(self) -> Framework:
        return self._torch

    @property
    def lost_a_worker(self) -> bool:
        """As opposed to an error in the user's code, which would only come again."""
        return self._fault is not None and lost_a_worker(self._fault)
