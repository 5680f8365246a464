"""The Keras callback. Importing this imports TensorFlow."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainwire._agent.worker.context import get_context, report
from trainwire._run.config import check_choice
from trainwire._run.storage.checkpoint import Checkpoint
from trainwire.tensorflow._trainer import KERAS_FILE

__all__ = ["ReportCheckpointCallback"]

_SPANS = ("epoch", "train", "test", "predict", "train_batch", "test_batch", "predict_batch")
_MOMENTS = tuple(f"{span}_{edge}" for span in _SPANS for edge in ("begin", "end"))


def _hook(moment: str) -> Callable[..., None]:
    def hook(self: Any, *arguments: Any, logs: Any = None, **_: Any) -> None:
        self._handle(moment, logs or next((argument for argument in arguments if isinstance(argument, Mapping)), {}))

    return hook


class ReportCheckpointCallback(tf.keras.callbacks.Callback):  # type: ignore[misc]
    """Reports Keras's metrics, and checkpoints the model as `model.keras`.

    Moments are named as Keras's hooks are, such as "epoch_end" or "train_batch_end". `metrics` picks from the
    logs: a name, a list of names, or a dict from the name to report to Keras's name.
    """

    def __init__(
        self,
        checkpoint_on: str | Sequence[str] = "epoch_end",
        report_metrics_on: str | Sequence[str] = "epoch_end",
        metrics: str | Sequence[str] | Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self._checkpoint_on = _moments("checkpoint_on", checkpoint_on)
        self._names = metrics if metrics is None or isinstance(metrics, Mapping) else {n: n for n in _listed(metrics)}
        self._report_on = {*self._checkpoint_on, *_moments("report_metrics_on", report_metrics_on)}
        # Any batch hook makes Keras wait for each step's results, so those that nobody needs are Keras's own again.
        for hook in (f"on_{moment}" for moment in _MOMENTS if "batch" in moment and moment not in self._report_on):
            if getattr(type(self), hook) is getattr(ReportCheckpointCallback, hook):
                setattr(self, hook, getattr(super(), hook))

    on_epoch_begin, on_epoch_end = _hook("epoch_begin"), _hook("epoch_end")
    on_train_begin, on_train_end = _hook("train_begin"), _hook("train_end")
    on_test_begin, on_test_end = _hook("test_begin"), _hook("test_end")
    on_predict_begin, on_predict_end = _hook("predict_begin"), _hook("predict_end")
    on_train_batch_begin, on_train_batch_end = _hook("train_batch_begin"), _hook("train_batch_end")
    on_test_batch_begin, on_test_batch_end = _hook("test_batch_begin"), _hook("test_batch_end")
    on_predict_batch_begin, on_predict_batch_end = _hook("predict_batch_begin"), _hook("predict_batch_end")

    def _handle(self, moment: str, logs: Mapping[str, Any]) -> None:
        if moment not in self._report_on:
            return
        if missing := set((self._names or {}).values()) - logs.keys():
            raise KeyError(f"Keras logs no {sorted(missing)} at {moment}, only {sorted(logs)}.")
        metrics = logs if self._names is None else {name: logs[key] for name, key in self._names.items()}
        if moment not in self._checkpoint_on:
            report(metrics)
            return
        with tempfile.TemporaryDirectory() as folder:
            # Every worker must save, since reading some variables is a collective. One copy is enough to keep.
            self.model.save(file := os.path.join(folder, KERAS_FILE))
            if get_context().get_world_rank() != 0:
                os.remove(file)
            report(metrics, Checkpoint(folder))  # even an empty one, so that get_checkpoint() follows on every rank


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _moments(argument: str, names: str | Sequence[str]) -> list[str]:
    for name in _listed(names):
        check_choice(f"ReportCheckpointCallback({argument}={{!r}})", name, _MOMENTS)
    return _listed(names)
