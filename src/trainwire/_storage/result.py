"""The public outcome of a run."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from trainwire._config import check_choice
from trainwire._errors import TrainingFailedError
from trainwire._storage.checkpoint import Checkpoint


@dataclass(kw_only=True)
class Result:
    """What `fit()` returns.

    `metrics` are rank 0's at the latest checkpoint or, in a run without one, the last that it reported.
    `best_checkpoints` lists every checkpoint with its metrics, oldest first. `return_value` is rank 0's.
    """

    metrics: dict[str, Any] | None
    checkpoint: Checkpoint | None
    path: str
    error: TrainingFailedError | None = None
    best_checkpoints: list[tuple[Checkpoint, dict[str, Any]]] = field(default_factory=list, repr=False)
    return_value: Any = None

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint | None:
        check_choice("get_best_checkpoint(mode={!r})", mode, ("min", "max"))
        if not self.best_checkpoints:
            raise RuntimeError("The run reported no checkpoint.")
        scored = [(checkpoint, metrics[metric]) for checkpoint, metrics in self.best_checkpoints if metric in metrics]
        if not scored:
            known = sorted({name for _, metrics in self.best_checkpoints for name in metrics})
            raise RuntimeError(f"No checkpoint has the metric {metric!r}. They have: {', '.join(known)}.")
        comparable = [pair for pair in scored if not (isinstance(pair[1], float) and math.isnan(pair[1]))]
        return (min if mode == "min" else max)(comparable, key=lambda pair: pair[1])[0] if comparable else None
