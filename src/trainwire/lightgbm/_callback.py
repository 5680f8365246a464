"""Reports LightGBM's metrics and models, and loads those again."""

from __future__ import annotations

import os
import warnings
from typing import Any

import lightgbm
from lightgbm.callback import CallbackEnv

from trainwire._storage.checkpoint import Checkpoint
from trainwire._storage.model_checkpoint import ModelCheckpoint
from trainwire._trainers.boosting import MetricNames, Postprocessing, RoundReporter
from trainwire._worker.context import get_context

_LEARNER_NAMES = ("tree_learner", "tree", "tree_type", "tree_learner_type")


class RayTrainReportCallback:
    """Reports the metrics of each round, under names such as `valid-l2`, and checkpoints the model.

    Args:
        metrics: Picks from them: a name, a list of names, or a dict from the name to report to LightGBM's name.
        filename: The model's file in each checkpoint.
        frequency: Checkpoints after every so many rounds. With 0, a restart begins again.
        checkpoint_at_end: Whether to checkpoint after the last round. LightGBM tells no callback of an early stop.
        results_postprocessing_fn: Changes the metrics before they are reported.
    """

    CHECKPOINT_NAME = "model.txt"

    def __init__(
        self,
        metrics: MetricNames = None,
        filename: str = CHECKPOINT_NAME,
        frequency: int = 0,
        checkpoint_at_end: bool = True,
        results_postprocessing_fn: Postprocessing = None,
    ) -> None:
        self._reporter = RoundReporter(metrics, filename, frequency, results_postprocessing_fn)
        self._checkpoint_at_end = checkpoint_at_end

    @classmethod
    def get_model(cls, checkpoint: Checkpoint, filename: str = CHECKPOINT_NAME) -> lightgbm.Booster:
        """Loads the model that this callback has stored."""
        with checkpoint.as_directory() as folder:
            return lightgbm.Booster(model_file=os.path.join(folder, filename))

    def __call__(self, env: CallbackEnv) -> None:
        """LightGBM calls this after each round."""
        if env.iteration == env.begin_iteration:
            _warn_if_training_alone(env.params)
        results: dict[str, Any] = {}
        for data, name, value, _, *spread in env.evaluation_result_list or ():
            if spread and spread[0] is not None:  # from cross-validation
                results |= {f"{data}-{name}-mean": value, f"{data}-{name}-stdv": spread[0]}
            else:
                results[f"{data}-{name}"] = value
        rounds = env.iteration + 1
        is_due = self._reporter.is_due(rounds) or (self._checkpoint_at_end and rounds == env.end_iteration)
        self._reporter.report(results, env.model if is_due else None)


class LightGBMCheckpoint(ModelCheckpoint):
    """A checkpoint that holds one LightGBM model, as `model.txt`."""

    MODEL_FILENAME = "model.txt"

    @classmethod
    def from_model(
        cls, booster: lightgbm.Booster, *, preprocessor: Any = None, path: str | None = None
    ) -> LightGBMCheckpoint:
        """Saves the model in the folder `path`, or in a new temporary one."""
        return cls._saved(booster.save_model, cls.MODEL_FILENAME, preprocessor, path)

    def get_model(self) -> lightgbm.Booster:
        """Loads the model."""
        return RayTrainReportCallback.get_model(self, self.MODEL_FILENAME)


def _warn_if_training_alone(params: dict[str, Any]) -> None:
    is_parallel = "machines" in params and any(params.get(name, "serial") != "serial" for name in _LEARNER_NAMES)
    if not is_parallel and get_context().get_world_size() > 1 and get_context().get_world_rank() == 0:
        warnings.warn(
            "Each worker trains a model of its own, and only rank 0's is stored. To train one together, add "
            '"tree_learner": "data" and **get_network_params() to the parameters.',
            stacklevel=4,
        )
