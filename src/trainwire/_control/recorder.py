"""Puts what happens into the run's log and onto the terminal."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from trainwire._control.console import Console
from trainwire._net.explain.words import listing
from trainwire._storage.index import Entry
from trainwire._storage.metrics import numbers_in
from trainwire._storage.run_directory import RunDirectory
from trainwire._worker import events

_LAST_LINES = 15


class Recorder:
    def __init__(self, run: RunDirectory, console: Console, score: str | None) -> None:
        self.return_value: bytes | None = None
        self.last_metrics: dict[str, Any] | None = None
        self._log = run.log
        self._console = console
        self._score = score
        self._last_lines: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_LAST_LINES))

    def notify(self, text: str) -> None:
        self.announce("notice", text)

    def announce(self, event: str, text: str, **fields: Any) -> None:
        self._console.notify(text)
        self.note(event, **fields, text=text)

    def note(self, event: str, /, **fields: Any) -> None:
        self._log.append(event, None, **fields)
        self._log.flush()

    def record_report(self, rank: int, report: events.Reported) -> None:
        self._log.append("report", report.time, rank=rank, report=report.index, metrics=report.metrics)
        if rank == 0:
            self.last_metrics = report.metrics

    def record(self, rank: int | None, host: str, event: events.Event) -> None:
        log = self._log
        match event:
            case events.Output():
                self._console.show(_speaker(rank, host), event)
                if not event.transient:
                    log.append("output", rank=rank, host=host, stream=event.stream, text=event.text)
                    self._last_lines[_speaker(rank, host)].append(event.text)
            case events.Annotated():
                self.notify(f"rank {rank} notes {event.text}")
            case events.Loaded():
                log.append("worker_started", rank=rank, host=host, pid=event.pid)
            case events.Returned():
                log.append("worker_returned", rank=rank)
                self.return_value = event.value if rank == 0 else self.return_value
            case events.Raised():
                log.append("worker_raised", rank=rank, host=host, summary=event.summary, traceback=event.traceback)
            case events.Exited() if rank is not None:
                log.append("worker_exited", rank=rank, code=event.code, out_of_memory=event.out_of_memory)

    def checkpoint_stored(self, entry: Entry, report: int, size: int, removed: Sequence[Entry]) -> None:
        self.note("checkpoint", name=entry.name, report=report, metrics=entry.metrics, bytes=size)
        for old in removed:
            self.note("checkpoint_removed", name=old.name, reason="retention")
        if self._score and self._score not in numbers_in(entry.metrics):
            known = listing([repr(name) for name in numbers_in(entry.metrics)]) or "none"
            self.notify(
                f"warning: {entry.name} has no number under {self._score!r} (checkpoint_score_attribute); it has "
                f"{known}. It ranks last, and until a checkpoint has that number, none is deleted."
            )
            self._score = None  # once is enough

    def begin_attempt(self, attempt: int, workers: int) -> None:
        self._last_lines.clear()
        self.note("attempt_started", attempt=attempt, workers=workers)

    def flush(self) -> None:
        self._log.flush()
        self._console.refresh()

    def last_lines(self, rank: int | None, host: str) -> tuple[str, ...]:
        return tuple(self._last_lines[_speaker(rank, host)])


def _speaker(rank: int | None, host: str) -> str:
    return host if rank is None else f"rank {rank}"
