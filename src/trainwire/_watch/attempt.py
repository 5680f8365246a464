"""One set of workers, from when the user's launcher starts them until they have ended."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from trainwire._agent.protocol import events
from trainwire._net.explain.words import ranks
from trainwire._supervisor.health.hangs import HangDetector
from trainwire._supervisor.health.speed import SpeedWatch
from trainwire._supervisor.lifecycle.failures import CLEAN_EXIT, Failure, Fault, known_error, root_cause, to_fault

_SETTLE_S = 2.0  # for the other ranks' last words after a failure
_PATIENCE_S = 120.0


class Seat(NamedTuple):
    host: int
    name: str  # the host's
    pid: int


class Attempt:
    """Verdicts need every rank, so it gives none until all have joined, or after one is lost from sight."""

    def __init__(self, size: int, note: Callable[..., None], now: float) -> None:
        self.size = size
        self.seats: dict[int, Seat] = {}  # by rank
        self.rank_of: dict[tuple[int, int], int] = {}  # by host and process
        self.ended: set[int] = set()
        self.failures: list[Failure] = []
        self.summary = ""  # of why it failed, once that is logged
        self.hangs: HangDetector | None = None
        self.speed: SpeedWatch | None = None
        self._note = note
        self._watched_from = now
        self._missing_at: float | None = now + _PATIENCE_S
        self._failed_at = now

    @property
    def has_finished(self) -> bool:
        return len(self.ended) == self.size and not (self.failures or self.summary)

    def seat(self, rank: int, seat: Seat) -> None:
        if old := self.seats.get(rank):
            del self.rank_of[old.host, old.pid]  # it has started the real worker
        self.seats[rank], self.rank_of[seat.host, seat.pid] = seat, rank
        self._note("worker_placed", rank=rank, host=seat.name)
        self._note("worker_started", rank=rank, host=seat.name, pid=seat.pid)

    def watch(self, hangs: HangDetector, speed: SpeedWatch, now: float) -> None:
        self.hangs, self.speed, self._watched_from, self._missing_at = hangs, speed, now, None
        for rank in self.ended:
            hangs.hear(rank, CLEAN_EXIT)

    def stop_watching(self, who: str) -> None:
        if self.hangs:
            self._note("notice", text=f"{who} can no longer be watched, so there will be no verdicts; the job goes on")
        self.hangs = self.speed = None

    def hear(self, rank: int, event: events.Event, now: float) -> None:
        host = self.seats[rank].name
        if self.hangs and self.speed:
            self.hangs.now = now - self._watched_from
            self.hangs.hear(rank, event)
            if isinstance(event, events.Heartbeat):
                self.speed.hear_heartbeat(rank, event, now)
        match event:
            case events.Returned():
                self._note("worker_returned", rank=rank)
            case events.Raised():
                self._note("worker_raised", rank=rank, host=host, summary=event.summary, traceback=event.traceback)
            case events.Exited():
                self._note("worker_exited", rank=rank, code=event.code, out_of_memory=event.out_of_memory)
            case _:
                return
        self.ended.add(rank)
        if not isinstance(event, events.Returned) and event != CLEAN_EXIT:
            if not self.failures:
                self._failed_at = now
            if all(failure.rank != rank for failure in self.failures):
                self.failures.append(Failure(rank, host, event, known=known_error(event, ())))

    def tick(self, now: float) -> None:
        if self.failures and now >= self._failed_at + _SETTLE_S:
            self._log_failure()
        if self.hangs:
            self.hangs.tick(now - self._watched_from)
        elif self._missing_at and now >= self._missing_at and not self.ended:
            self._missing_at = None
            missing = ranks(set(range(self.size)) - self.seats.keys())
            self._note("notice", text=f"nothing has been heard from {missing}, and verdicts need every rank")

    def close(self, now: float) -> None:
        if self.speed:
            self.speed.finish(now)
        self._log_failure()

    def log_fault(self, fault: Fault) -> None:
        self.summary = fault.summary
        self._note("failure", kind=fault.kind, summary=self.summary, rank=fault.rank, host=fault.host)

    def _log_failure(self) -> None:
        if self.failures and not self.summary:
            self.log_fault(to_fault(self.failures))
            if known := root_cause(self.failures).known:
                self._note("notice", text=f"{self.summary}\n{known.advice}")
            if self.hangs:
                self.hangs.explain_crash()
