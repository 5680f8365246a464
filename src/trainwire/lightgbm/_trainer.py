"""The LightGBM trainer, and LightGBM's part in a run."""

from __future__ import annotations

import re
import socket
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightgbm.basic import LightGBMError

from trainwire._agent.worker.context import gather_from_all
from trainwire._agent.worker.forking import import_for_workers
from trainwire._agent.worker.specs import Framework, WorkerSpec
from trainwire._net.probe.sockets import reserve_ports
from trainwire._net.report import Backend
from trainwire._run.config import own_config
from trainwire._supervisor.trainer import Trainer, TrainerArguments

if TYPE_CHECKING:
    from typing_extensions import Unpack

_network: dict[str, Any] = {}
_held: list[socket.socket] = []  # this worker's port, until LightGBM is about to bind it
_MASKED_TYPES = {"i": "Int{}", "u": "UInt{}", "f": "Float{}", "b": "boolean"}  # by NumPy's kind


@dataclass
class LightGBMConfig:
    """Has no settings, like Ray Train's."""


class LightGBMTrainer(Trainer):
    """Runs a function on each of several workers, which train one model if it passes `get_network_params()` on.

    The function takes no argument, or one: `train_loop_config`. The other arguments are those of `TorchTrainer`.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        lightgbm_config: LightGBMConfig | None = None,
        **arguments: Unpack[TrainerArguments],
    ) -> None:
        own_config("lightgbm_config", lightgbm_config, LightGBMConfig)
        super().__init__(train_loop_per_worker, **arguments)

    def _framework(self) -> Framework:
        return LightGBM()


# LightGBM's part in a run. It connects the workers itself, from a list of their addresses.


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


# Makes Ray Data's frames fit for LightGBM.


def normalize_pandas_for_lightgbm(df: Any) -> Any:
    """Returns the frame with pandas' own types in place of Arrow's numbers and booleans, which LightGBM refuses."""
    import pandas

    arrow_types = {name: kind for name, kind in df.dtypes.items() if isinstance(kind, pandas.ArrowDtype)}
    return df.astype(
        {
            name: _MASKED_TYPES[kind.kind].format(8 * kind.itemsize)
            for name, kind in arrow_types.items()
            if kind.kind in _MASKED_TYPES
        }
    )
