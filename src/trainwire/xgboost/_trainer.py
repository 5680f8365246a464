"""The XGBoost trainer, XGBoost's part in a run, and the callback that reports its metrics and models."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import xgboost
from xgboost import collective
from xgboost.callback import TrainingCallback
from xgboost.core import XGBoostError

from trainwire._agent.worker.context import gather_from_all
from trainwire._agent.worker.forking import import_for_workers
from trainwire._agent.worker.specs import Framework, WorkerSpec
from trainwire._net.report import Backend
from trainwire._run.config import check_choice, own_config
from trainwire._run.storage.checkpoint import Checkpoint, ModelCheckpoint
from trainwire._supervisor.boosting import MetricNames, Postprocessing, RoundReporter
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


# Reports XGBoost's metrics and models, and loads those again.


class RayTrainReportCallback(TrainingCallback):
    """Reports the metrics of each round, under names such as `valid-logloss`, and checkpoints the model.

    Args:
        metrics: Picks from them: a name, a list of names, or a dict from the name to report to XGBoost's name.
        filename: The model's file in each checkpoint.
        frequency: Checkpoints after every so many rounds. With 0, a restart begins again.
        checkpoint_at_end: Whether to checkpoint the final model.
        results_postprocessing_fn: Changes the metrics before they are reported.
    """

    CHECKPOINT_NAME = "model.ubj"

    def __init__(
        self,
        metrics: MetricNames = None,
        filename: str = CHECKPOINT_NAME,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Postprocessing = None,
    ) -> None:
        super().__init__()
        self._reporter = RoundReporter(metrics, filename, frequency, results_postprocessing_fn)
        self._checkpoint_at_end = checkpoint_at_end
        self._history: TrainingCallback.EvalsLog | None = None
        self._saved_rounds: int | None = None

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> xgboost.Booster:
        """Loads the model that this callback has stored."""
        with checkpoint.as_directory() as folder:
            return xgboost.Booster(model_file=os.path.join(folder, filename))

    def after_iteration(self, model: Any, epoch: int, evals_log: TrainingCallback.EvalsLog) -> bool:
        """XGBoost calls this after each round."""
        self._history = evals_log
        is_due = self._reporter.is_due(epoch + 1)
        if is_due:
            self._saved_rounds = model.num_boosted_rounds()
        self._reporter.report(self._latest_results(), model if is_due else None)
        return False

    def after_training(self, model: Any) -> Any:
        """XGBoost calls this at the end."""
        has_trained = self._history is not None  # a run that is resumed after its last round has not
        if self._checkpoint_at_end and has_trained and model.num_boosted_rounds() != self._saved_rounds:
            self._reporter.report(self._latest_results(), model)
        self._history = self._saved_rounds = None
        return model

    def _latest_results(self) -> dict[str, Any]:
        history = self._history or {}
        return {f"{data}-{name}": values[-1] for data in history for name, values in history[data].items()}


class XGBoostCheckpoint(ModelCheckpoint):
    """A checkpoint that holds one XGBoost model, as `model.json`."""

    MODEL_FILENAME = "model.json"

    @classmethod
    def from_model(
        cls, booster: xgboost.Booster, *, preprocessor: Any = None, path: str | None = None
    ) -> XGBoostCheckpoint:
        """Saves the model in the folder `path`, or in a new temporary one."""
        return cls._saved(booster.save_model, cls.MODEL_FILENAME, preprocessor, path)

    def get_model(self) -> xgboost.Booster:
        """Loads the model."""
        return RayTrainReportCallback.get_model(self, self.MODEL_FILENAME)
