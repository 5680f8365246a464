"""MLflow's tracking, through its client, so that the script's own active run is left alone."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from trainwire._run.config import check_type
from trainwire._run.storage.metrics import flatten
from trainwire._supervisor.callbacks import TrainRunContext
from trainwire.callbacks._tracker import Point, Sink, TrackerCallback, shown_config, shown_run_path

# MLflow's limits
_MAX_NAME = 250
_MAX_PARAMETER = 6000


class MLflowCallback(TrackerCallback):
    """Records each `fit()` as an MLflow run: `train_loop_config`, rank 0's numeric metrics, and how it ended.

    `tracking_uri` and `experiment_name` default to MLflow's own settings. The step is the latest value of the metric
    `step_metric`. Without one, reports are counted.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment_name: str | None = None,
        *,
        tags: Mapping[str, str] | None = None,
        step_metric: str | None = None,
    ) -> None:
        super().__init__("MLflow", "mlflow", step_metric)
        check_type("MLflowCallback(tracking_uri)", tracking_uri, str)
        check_type("MLflowCallback(experiment_name)", experiment_name, str)
        check_type("MLflowCallback(tags)", tags, Mapping)
        self._tracking_uri = tracking_uri
        self._experiment_name = experiment_name
        self._tags = {name: str(value) for name, value in (tags or {}).items()}

    def _open(self, run_context: TrainRunContext) -> Sink:
        return _MlflowRun(self._tracking_uri, self._experiment_name, self._tags, run_context)


class _MlflowRun:
    def __init__(self, uri: str | None, experiment: str | None, tags: dict[str, str], context: TrainRunContext) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = MlflowClient(uri)
        tags = {"trainwire.path": shown_run_path(context), **tags}
        run = self._client.create_run(self._experiment_id(experiment), tags=tags, run_name=context.run_config.name)
        self._id = run.info.run_id
        texts = {_legal(name): str(value)[:_MAX_PARAMETER] for name, value in flatten(shown_config(context))}
        self._client.log_batch(self._id, params=[Param(*pair) for pair in texts.items()], synchronous=True)

    def write(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [Metric(_legal(point.name), point.value, int(point.time * 1000), point.step) for point in points]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self, error: BaseException | None) -> None:
        status = "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"
        self._client.set_terminated(self._id, status)

    def _experiment_id(self, name: str | None) -> str:
        from mlflow import MlflowException

        # `mlflow.set_experiment` sets the first of these.
        if not name and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return chosen
        name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        try:
            found = self._client.get_experiment_by_name(name)
            return str(found.experiment_id if found else self._client.create_experiment(name))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run of a sweep was quicker
                raise
            return str(self._client.get_experiment_by_name(name).experiment_id)


def _legal(name: str) -> str:
    """One name that MLflow refuses would cost the whole batch."""
    parts = re.sub(r"[^/\w.\- :]", "_", name[:_MAX_NAME]).split("/")
    return "/".join(re.sub(r"^\.+", "_", part) for part in parts if part) or "_"
