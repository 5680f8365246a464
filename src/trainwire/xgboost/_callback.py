"""Reports XGBoost's metrics and models, and loads those again."""

from __future__ import annotations

import os
from typing import Any

import xgboost
from xgboost.callback import TrainingCallback

from trainwire._run.storage.checkpoint import Checkpoint, ModelCheckpoint
from trainwire._supervisor.boosting import MetricNames, Postprocessing, RoundReporter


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
