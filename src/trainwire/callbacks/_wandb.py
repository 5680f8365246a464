"""Weights & Biases, in a run of our own, so that the script's `wandb.run` is left alone."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from trainwire._supervisor.callbacks import TrainRunContext
from trainwire.callbacks._tracker import Point, Sink, TrackerCallback, shown_config, shown_run_path

_STEP = "trainwire/step"


class WandbCallback(TrackerCallback):
    """Records each `fit()` as a Weights & Biases run: `train_loop_config`, rank 0's numeric metrics, and its end.

    Args:
        project: By default, W&B's own setting. So are the login and the mode.
        step_metric: The metric whose latest value is the step. Without one, reports are counted.
        **init_arguments: Further arguments of `wandb.init`, such as `entity`, `tags` or `mode="offline"`. `name` and
            `group` default to the run's name, so a resumed run stands beside its earlier parts.
    """

    def __init__(self, project: str | None = None, *, step_metric: str | None = None, **init_arguments: Any) -> None:
        super().__init__("Weights & Biases", "wandb", step_metric)
        self._arguments = {"project": project, **init_arguments}

    def _open(self, run_context: TrainRunContext) -> Sink:
        return _WandbRun(self._arguments, run_context)


class _WandbRun:
    def __init__(self, arguments: Mapping[str, Any], context: TrainRunContext) -> None:
        import wandb

        name, config = context.run_config.name, shown_config(context)
        config |= {"trainwire.path": shown_run_path(context), **(arguments.get("config") or {})}
        defaults = {
            "name": name,
            "group": name,
            "reinit": "create_new",
            "settings": {"console": "off"},  # it would take over the terminal on which the run is shown
        }
        self._run = wandb.init(**{**defaults, **arguments, "config": config})
        # W&B drops what is logged under an earlier step of its own, and a restart does go back.
        self._run.define_metric(_STEP, hidden=True)
        self._run.define_metric("*", step_metric=_STEP)

    def write(self, points: Sequence[Point]) -> None:
        for (step, _), row in itertools.groupby(points, lambda point: (point.step, point.time)):
            self._run.log({_STEP: step, **{point.name: point.value for point in row}})

    def close(self, error: BaseException | None) -> None:
        self._run.finish(exit_code=0 if error is None else 1)
