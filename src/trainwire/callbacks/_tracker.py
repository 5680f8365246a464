"""What the callbacks for all trackers share."""

from __future__ import annotations

import abc
import importlib.util
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainwire._config import check_type
from trainwire._storage.checkpoint import Checkpoint
from trainwire._storage.event_log import LogReader
from trainwire._storage.metrics import numbers_in, to_plain
from trainwire._storage.run_directory import LOG_FILE
from trainwire._supervisor.callbacks import TrainRunContext, UserCallback
from trainwire._supervisor.project.record import hide_secret
from trainwire.callbacks._sender import Point, Sender, Sink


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
    total = in_attempt = 0
    for event in LogReader(Path(run_context.local_path, LOG_FILE)).read(skim=["report", "output"]):
        if event["event"] in ("run_started", "attempt_started"):
            total, in_attempt = total + in_attempt, 0
        elif event["event"] == "report" and event.get("rank") == 0 and isinstance(event.get("report"), int):
            in_attempt = event["report"] + 1
    return total + in_attempt
