"""What the report callbacks of XGBoost and LightGBM share."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainwire._agent.worker.context import get_context, report
from trainwire._run.config import check_count
from trainwire._run.storage.checkpoint import Checkpoint

MetricNames = str | Sequence[str] | Mapping[str, str] | None
Postprocessing = Callable[[dict[str, Any]], dict[str, Any]] | None


class RoundReporter:
    def __init__(self, metrics: MetricNames, filename: str, frequency: int, postprocess: Postprocessing) -> None:
        names = [metrics] if isinstance(metrics, str) else metrics or ()
        self._names = names if isinstance(names, Mapping) else {name: name for name in names}
        self._filename = filename
        self._frequency = check_count("RayTrainReportCallback(frequency={!r})", frequency, 0)
        self._postprocess = postprocess

    def is_due(self, rounds: int) -> bool:
        return self._frequency > 0 and rounds % self._frequency == 0

    def report(self, results: dict[str, Any], model: Any = None) -> None:
        """Every rank holds the same `model`, so only rank 0 saves it."""
        if missing := set(self._names.values()) - results.keys():
            raise KeyError(f"RayTrainReportCallback(metrics): there is no {sorted(missing)}, only {sorted(results)}.")
        metrics = {name: results[key] for name, key in self._names.items()} or dict(results)
        if self._postprocess:
            metrics = self._postprocess(metrics)
        if model is None:
            report(metrics)
            return
        with tempfile.TemporaryDirectory() as folder:
            if get_context().get_world_rank() == 0:
                model.save_model(os.path.join(folder, self._filename))
            report(metrics, Checkpoint(folder))  # even an empty one, so that get_checkpoint() follows on every rank
