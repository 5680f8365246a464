"""A stored run, read from outside its driver."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from trainwire._storage.event_log import LogReader
from trainwire._view import driver, events
from trainwire._view.curves import Curves
from trainwire._view.state import KEPT, RunState

BULK = ("report", "output")
POLL_S = 0.1
_KEPT_RUNS = 20


class History:
    """Every run that one log holds. Reading raises ValueError, with the cause, for a log that cannot be read."""

    def __init__(self, log: Path, curves: Curves | None = None) -> None:
        self.log = log
        self.folder = log.parent
        self.curves = curves
        self.runs: deque[RunState] = deque(maxlen=_KEPT_RUNS)
        self.output: deque[events.Output] = deque(maxlen=KEPT)  # the latest run's last lines
        self._reader = LogReader(log)
        self._damaged_events = 0

    @property
    def latest(self) -> RunState:
        if not self.runs:
            raise ValueError(f"{self.log} records no run yet")
        return self.runs[-1]

    @property
    def damaged_lines(self) -> int:
        return self._reader.damaged_lines + self._damaged_events

    @property
    def is_replaced(self) -> bool:
        return self._reader.is_replaced()

    def catch_up(self, skim: Collection[str] = ()) -> History:
        deque(self.read(skim), maxlen=0)
        return self

    def read(self, skim: Collection[str] = ()) -> Iterator[tuple[events.Event, dict[str, Any]]]:
        """Yields what is new, typed and as it was written. Afterwards the latest run's state is up to date."""
        yield from self._fold(skim)
        if not self.runs or not (run := self.latest).is_live:
            return
        if alive := driver.is_alive(self.folder, run.start):
            run.advance(time.time())
            return
        yield from self._fold(skim)  # it may have ended in good order since
        if run.is_live:
            run.end("unknown" if alive is None else "dead")

    def _fold(self, skim: Collection[str]) -> Iterator[tuple[events.Event, dict[str, Any]]]:
        try:
            for record in self._reader.read(skim):
                try:
                    event = events.parse(record)
                except ValueError:
                    self._damaged_events += 1
                    continue
                if event:
                    self._apply(event)
                    yield event, record
        except OSError as error:
            raise ValueError(f"cannot read {self.log}: {error.strerror}") from None

    def _apply(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            if self.runs and self.latest.is_live:
                self.latest.end("dead")
            inherited = dict(self.latest.checkpoints) if self.runs else {}
            self.runs.append(RunState(event))
            self.latest.checkpoints = inherited
            self.output.clear()
        elif self.runs:
            self.runs[-1].apply(event)
            if isinstance(event, events.Output):
                self.output.append(event)
        if self.curves:
            self.curves.apply(event)


def glance(log: Path) -> RunState | str:
    """The latest run, or why it cannot be read."""
    try:
        return History(log).catch_up(skim=BULK).latest
    except ValueError as error:
        return str(error)
