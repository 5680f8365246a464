"""The Keras callback. Importing this imports TensorFlow."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainwire._config import check_choice
from trainwire._storage.checkpoint import Checkpoint
from trainwire._worker.context import get_context, report

__all__ = ["ReportCheckpointCallback"]

_SPANS = ("epoch", "train", "test", "predict", "train_batch", "test_batch", "predict_batch")
_MOMENTS = tuple(f"{span}_{edge}" for span in _SPANS for edge in ("begin", "end"))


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
        # Only the hooks in use are set: any batch hook makes Keras wait for each step's results.
        hooked = {*self._checkpoint_on, *_moments("report_metrics_on", report_metrics_on)}
        for moment in hooked:
            setattr(self, f"on_{moment}", functools.partial(self._handle, moment))

    def _handle(self, moment: str, *arguments: Any, logs: Mapping[str, Any] | None = None) -> None:
        logs = logs or next((argument for argument in arguments if isinstance(argument, Mapping)), {})
        if missing := set((self._names or {}).values()) - logs.keys():
            raise KeyError(f"Keras logs no {sorted(missing)} at {moment}, only {sorted(logs)}.")
        metrics = logs if self._names is None else {name: logs[key] for name, key in self._names.items()}
        if moment not in self._checkpoint_on:
            report(metrics)
            return
        with tempfile.TemporaryDirectory() as folder:
            # Every worker must save, since reading some variables is a collective. One copy is enough to keep.
            self.model.save(os.path.join(folder, "model.keras"))
            report(metrics, Checkpoint(folder) if get_context().get_world_rank() == 0 else None)


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _moments(argument: str, names: str | Sequence[str]) -> list[str]:
    for name in _listed(names):
        check_choice(f"ReportCheckpointCallback({argument}={{!r}})", name, _MOMENTS)
    return _listed(names)
