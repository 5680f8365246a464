"""Sends rank 0's metrics to an experiment tracker: what all trackers share, and then each one's callback."""

from __future__ import annotations

import abc
import importlib.util
import itertools
import os
import queue
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from trainwire._run.config import check_type
from trainwire._run.storage.checkpoint import Checkpoint
from trainwire._run.storage.metrics import flatten, numbers_in, to_plain
from trainwire._run.storage.run_directory import LOG_FILE
from trainwire._run.view.screen import write
from trainwire._run.view.summary import Summarizer
from trainwire._supervisor.callbacks import TrainRunContext, UserCallback
from trainwire._supervisor.project.record import hide_secret

PATIENCE_S = 30.0
MAX_WAITING = 200_000
_BATCH = 500
_SEND_EVERY_S = 1.0
_SAY_WAITING_AFTER_S = 5.0

# MLflow's limits
_MAX_NAME = 250
_MAX_PARAMETER = 6000

_WANDB_STEP = "trainwire/step"


class TrackerCallback(UserCallback, abc.ABC):
    def __init__(self, tracker: str, package: str, step_metric: str | None) -> None:
        check_type(f"{type(self).__name__}(step_metric)", step_metric, str)
        if not importlib.util.find_spec(package):
            raise ModuleNotFoundError(f"{type(self).__name__} needs {package}: pip install {package}", name=package)
        self._tracker = tracker
        self._step_metric = step_metric
        self._senders: dict[str, Sender] = {}  # by run, since one instance may serve several at once
        self._steps: dict[str, int] = {}

    @abc.abstractmethod
    def _open(self, run_context: TrainRunContext) -> Sink: ...

    def before_run(self, run_context: TrainRunContext) -> None:
        self._senders[run_context.run_id] = Sender(self._tracker, lambda: self._open(run_context))
        self._steps[run_context.run_id] = 0 if self._step_metric else _earlier_reports(run_context)

    def after_report(
        self, run_context: TrainRunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        numbers, now, step = numbers_in(metrics[0]), time.time(), self._steps[run_context.run_id]
        if not self._step_metric:
            step += 1
        elif abs(reported := numbers.get(self._step_metric, step)) < 2**63:
            step = int(reported)
        self._steps[run_context.run_id] = step
        self._senders[run_context.run_id].add([Point(name, float(value), step, now) for name, value in numbers.items()])

    def after_run(self, run_context: TrainRunContext, error: BaseException | None) -> None:
        self._steps.pop(run_context.run_id, None)
        if sender := self._senders.pop(run_context.run_id, None):
            sender.close(error)


def shown_config(context: TrainRunContext) -> dict[str, Any]:
    """Without its tokens and passwords, since all who see the tracker read this."""

    def shown(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shown(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [shown(name, item) for item in value]
        return hide_secret(name, value) if isinstance(value, str) else value

    config = context.train_loop_config
    return dict(shown("", to_plain(config))) if isinstance(config, Mapping) else {}


def shown_run_path(context: TrainRunContext) -> str:
    """A storage URI may hold a secret key, before its `@` or in its query, and all who see the tracker read this."""
    storage = os.fspath(context.run_config.storage_path or "")
    scheme, separator, rest = storage.partition("://")
    if separator:
        storage = f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}"
    elif not context.run_config.storage_filesystem:
        return context.local_path
    return f"{storage.rstrip('/')}/{context.run_config.name}"


def _earlier_reports(run_context: TrainRunContext) -> int:
    """Rank 0's, in the runs that this one resumes."""
    summarizer = Summarizer(Path(run_context.local_path, LOG_FILE))
    summarizer.catch_up()
    return summarizer.summary.first_rank_reports


class Point(NamedTuple):
    name: str
    value: float
    step: int
    time: float


class Sink(Protocol):
    def write(self, points: Sequence[Point]) -> None: ...

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the run."""


class Sender:
    """Carries points to a tracker from a thread, so that one which is slow or down never holds up the training."""

    def __init__(self, tracker: str, open_sink: Callable[[], Sink]) -> None:
        """Raises what `open_sink` does, or TimeoutError."""
        self._tracker = tracker
        self._waiting: deque[Point] = deque(maxlen=MAX_WAITING)
        self._given = self._delivered = 0
        self._has_warned = False
        self._run_error: BaseException | None = None
        self._ending = threading.Event()
        self._news: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, args=(open_sink,), name=f"trainwire {tracker}", daemon=True).start()
        try:
            self._await_news()
        except BaseException as error:
            self._run_error = error
            self._ending.set()
            raise

    def add(self, points: Sequence[Point]) -> None:
        self._given += len(points)
        self._waiting.extend(points)

    def close(self, run_error: BaseException | None) -> None:
        self._run_error = run_error
        self._ending.set()
        try:
            self._await_news()
        except Exception as error:
            _say(f"Warning: {self._tracker} did not record the run's end: {error}")
        if lost := self._given - self._delivered:
            _say(f"Warning: {self._tracker} lacks {lost} of {self._given} values. The run's event log has them all.")

    def _await_news(self) -> None:
        """Gives up only when nothing has been delivered for a while."""
        delivered, patience, has_said = self._delivered, min(_SAY_WAITING_AFTER_S, PATIENCE_S), False
        while True:
            try:
                error = self._news.get(timeout=patience)
                break
            except queue.Empty:
                if has_said and delivered == self._delivered:
                    raise TimeoutError(f"{self._tracker} gave no answer for {PATIENCE_S:g} s") from None
            _say(f"waiting for {self._tracker}")
            delivered, patience, has_said = self._delivered, PATIENCE_S, True
        if error:
            raise error

    def _serve(self, open_sink: Callable[[], Sink]) -> None:
        try:
            sink = open_sink()
            self._news.put(None)
            while not self._ending.wait(_SEND_EVERY_S):
                self._deliver(sink)
            self._deliver(sink)
            sink.close(self._run_error)
            self._news.put(None)
        except Exception as error:
            self._news.put(error)

    def _deliver(self, sink: Sink) -> None:
        while batch := [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]:
            try:
                sink.write(batch)
                self._delivered += len(batch)
            except Exception as error:
                if not self._has_warned:
                    _say(f"Warning: {self._tracker} did not take some metrics, and the training goes on: {error}")
                self._has_warned = True


def _say(text: str) -> None:
    write(sys.stderr, f"trainwire: {text}\n")


# MLflow's tracking, through its client, so that the script's own active run is left alone.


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


# TensorBoard's event files, written with tensorboardX: TensorBoard's own writer would import TensorFlow.


class TensorBoardCallback(TrackerCallback):
    """Writes rank 0's numeric metrics into `log_dir/RUN_NAME`, or into `tensorboard` in the run directory.

    The step is the latest value of the metric `step_metric`. Without one, reports are counted.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None, *, step_metric: str | None = None) -> None:
        super().__init__("TensorBoard", "tensorboardX", step_metric)
        if log_dir is not None and "://" in os.fspath(log_dir):
            raise ValueError(f"TensorBoardCallback(log_dir={log_dir!r}): it must be a folder, not a URI.")
        self._log_dir = None if log_dir is None else Path(log_dir).expanduser().absolute()

    def _open(self, run_context: TrainRunContext) -> Sink:
        own = self._log_dir and self._log_dir / str(run_context.run_config.name)
        return _EventFile(own or Path(run_context.local_path, "tensorboard"), run_context.run_id)


class _EventFile:
    def __init__(self, folder: Path, run_id: str) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        folder.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{run_id[:8]}")

    def write(self, points: Sequence[Point]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        for point in points:
            summary = {"value": [{"tag": point.name, "simple_value": point.value}]}
            self._writer.write_event(Event(wall_time=point.time, step=point.step, summary=summary))
        self._writer.flush()

    def close(self, error: BaseException | None) -> None:
        self._writer.close()


# Weights & Biases, in a run of our own, so that the script's `wandb.run` is left alone.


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
        self._run.define_metric(_WANDB_STEP, hidden=True)
        self._run.define_metric("*", step_metric=_WANDB_STEP)

    def write(self, points: Sequence[Point]) -> None:
        for (step, _), row in itertools.groupby(points, lambda point: (point.step, point.time)):
            self._run.log({_WANDB_STEP: step, **{point.name: point.value for point in row}})

    def close(self, error: BaseException | None) -> None:
        self._run.finish(exit_code=0 if error is None else 1)
