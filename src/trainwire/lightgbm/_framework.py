"""LightGBM's part in a run. It connects the workers itself, from a list of their addresses."""

from __future__ import annotations

import re
import socket
import warnings
from dataclasses import dataclass
from typing import Any

from lightgbm.basic import LightGBMError

from trainwire._net.probe.sockets import reserve_ports
from trainwire._net.report import Backend
from trainwire._worker.forking import import_for_workers
from trainwire._worker.gather import gather_from_all
from trainwire._worker.specs import Framework, WorkerSpec

_network: dict[str, Any] = {}
_held: list[socket.socket] = []  # this worker's port, until LightGBM is about to bind it


def get_network_params() -> dict[str, Any]:
    """Returns `machines`, `num_machines` and `local_listen_port`, to be added to LightGBM's parameters.

    Outside a `LightGBMTrainer` it warns, and returns an empty dict.
    """
    if not _network:
        warnings.warn("get_network_params() is empty, since no LightGBMTrainer runs this process.", stacklevel=2)
    while _held:
        _held.pop().close()
    return dict(_network)


def preload() -> bool:
    return import_for_workers(["lightgbm"])


@dataclass(frozen=True)
class LightGBM(Framework):
    preload: str = __name__

    def needed_module(self) -> str:
        return "lightgbm"

    def backend(self, use_gpu: bool, shares_gpu: bool) -> Backend:
        return "tcp4"

    def prepare(self, spec: WorkerSpec, store_fd: int | None) -> None:
        if spec.gpus:
            spec.hide_other_gpus()

    def connect(self, spec: WorkerSpec, store_fd: int | None) -> None:
        _held.extend(reserve_ports(1, spec.pin.ports))
        port = _held[0].getsockname()[1]
        machines = gather_from_all(f"{spec.pin.ips[0]}:{port}")
        if spec.pin.tunnelled:  # LightGBM finds its rank by its address, which no interface has then
            machines.insert(0, f"rank={spec.rank}")
        _network.update(num_machines=spec.world_size, local_listen_port=port, machines=",".join(machines))

    def blames_peer(self, error: BaseException) -> bool:
        return isinstance(error, LightGBMError) and re.search("Socket (recv|send) error", str(error)) is not None
