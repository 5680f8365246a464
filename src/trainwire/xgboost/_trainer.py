"""The XGBoost trainer, and XGBoost's part in a run."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import xgboost
from xgboost import collective
from xgboost.core import XGBoostError

from trainwire._agent.worker.context import gather_from_all
from trainwire._agent.worker.forking import import_for_workers
from trainwire._agent.worker.specs import Framework, WorkerSpec
from trainwire._net.report import Backend
from trainwire._run.config import check_choice, own_config
from trainwire._supervisor.trainer import Trainer, TrainerArguments

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OLDEST = (2, 1)
_SHUTDOWN_S = 5
_tracker: xgboost.RabitTracker | None = None


@dataclass
class XGBoostConfig:
    """How XGBoost's workers talk. The only communicator is "rabit"."""

    xgboost_communicator: str = "rabit"

    def __post_init__(self) -> None:
        check_choice("XGBoostConfig(xgboost_communicator={!r})", self.xgboost_communicator, ("rabit",))


class XGBoostTrainer(Trainer):
    """Runs a function on each of several workers, in which `xgboost.train` fits one model to all workers' rows.

    The function takes no argument, or one: `train_loop_config`. The other arguments are those of `TorchTrainer`.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        xgboost_config: XGBoostConfig | None = None,
        **arguments: Unpack[TrainerArguments],
    ) -> None:
        own_config("xgboost_config", xgboost_config, XGBoostConfig)
        super().__init__(train_loop_per_worker, **arguments)

    def _framework(self) -> Framework:
        return XGBoost()


# XGBoost's part in a run. Rank 0 holds the tracker, and each worker is known by the address from which it calls.


def preload() -> bool:
    return import_for_workers(["xgboost"])


@dataclass(frozen=True)
class XGBoost(Framework):
    preload: str = __name__

    def needed_module(self) -> str:
        return "xgboost"

    def backend(self, use_gpu: bool, shares_gpu: bool) -> Backend:
        return "tcp"

    def prepare(self, spec: WorkerSpec, store_fd: int | None) -> None:
        if spec.gpus:
            spec.hide_other_gpus()  # so that device="cuda" is this worker's own

    def connect(self, spec: WorkerSpec, store_fd: int | None) -> None:
        global _tracker
        if tuple(map(int, re.findall(r"\d+", xgboost.__version__)[:2])) < _OLDEST:
            raise RuntimeError(f"XGBoostTrainer needs XGBoost 2.1 or later, and this host has {xgboost.__version__}.")
        if spec.pin.tunnelled:
            raise RuntimeError("XGBoost cannot use SSH tunnels, since they hide from its tracker who is calling.")
        if spec.rank == 0:
            _tracker = xgboost.RabitTracker(spec.world_size, spec.pin.ips[0], sortby="task")
            _tracker.start()
        address = gather_from_all(_tracker and _tracker.worker_args())[0]
        collective.init(**address, dmlc_task_id=f"{spec.rank:08d}")  # the tracker sorts these as text

    def disconnect(self) -> None:
        with contextlib.suppress(XGBoostError):  # the training is over, and a peer may have gone
            collective.finalize()
            if _tracker:
                _tracker.wait_for(_SHUTDOWN_S)

    def blames_peer(self, error: BaseException) -> bool:
        return isinstance(error, XGBoostError) and re.search(r"\[(loop|socket)\.(cc|h):", str(error)) is not None
