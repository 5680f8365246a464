"""Carries points to a tracker from a thread, so that one which is slow or down never holds up the training."""

from __future__ import annotations

import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from trainwire._view.screen import write

PATIENCE_S = 30.0
MAX_WAITING = 200_000
_BATCH = 500
_SEND_EVERY_S = 1.0
_SAY_WAITING_AFTER_S = 5.0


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
