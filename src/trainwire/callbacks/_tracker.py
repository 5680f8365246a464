"""What the callbacks for all trackers share."""

from __future__ import annotations

import abc
import importlib.util
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from trainwire._run.config import check_type
from trainwire._run.storage.checkpoint import Checkpoint
from trainwire._run.storage.metrics import numbers_in, to_plain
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
