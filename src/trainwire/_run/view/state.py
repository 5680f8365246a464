"""Folds one run's events into its state and its goodput. Memory does not grow with reports, output or checkpoints.

These classes are stored in the log's summary, so a change to what they hold needs a new `summary.FORMAT`.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import signal
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from trainwire._run.storage.index import score_of
from trainwire._run.view import events

KEPT = 200  # of each thing that a long run has without end
TRAIN = "train"
RECOVER = "recover"  # from a failure until the next attempt is placed
START = "start"  # all of the start-up, in a log without phases
RESIZED = "resized"
_KEPT_SPANS = 200
_PACE_REPORTS = 50


class WorkerStatus(Struct):
    rank: int
    host: str = ""
    addresses: tuple[str, ...] = ()
    device: str = ""
    pid: int | None = None
    state: str = "starting"
    reports: int = 0
    last_report: float | None = None
    metrics: dict[str, Any] = {}

    @property
    def is_active(self) -> bool:
        return self.state in ("starting", "running")

    @property
    def has_failed(self) -> bool:
        return not self.is_active and self.state not in ("finished", "stopped")


class Span(Struct):
    phase: str
    start: float
    seconds: float = 0.0


class AttemptState(Struct):
    number: int
    workers: int
    phases: list[Span]

    @property
    def start_up(self) -> list[Span]:
        return list(itertools.takewhile(lambda span: span.phase not in (TRAIN, RECOVER), self.phases))


class Incident(Struct):
    """A failure, or a resize."""

    time: float
    attempt: int
    kind: str
    summary: str
    rank: int | None = None
    host: str | None = None
    detail: str = ""
    recovery_seconds: float | None = None
    resumed_at_step: int | None = None
    steps_lost: int | None = None


class Goodput(Struct):
    """The part of a run's wall time that went to steps that counted.

    Exact where `Progress` says when each attempt's steps began, and what was lost. Otherwise an upper bound.
    """

    is_exact: bool = False
    stalled_at: float | None = None  # a stall counts only if the job goes on after it, as after an evaluation
    _spans: list[tuple[float, float]] = []  # that are over
    _older_s: float = 0.0  # of spans that are no longer listed
    _since: float | None = None
    _checkpoint_at: float | None = None
    _has_progress: bool = False

    def seconds(self, now: float) -> float:
        running = 0.0 if self._since is None else self._end(self._since, now) - self._since
        return self._older_s + sum(end - start for start, end in self._spans) + running

    def checkpoint(self, now: float) -> None:
        self._checkpoint_at = now

    def train(self, now: float) -> None:
        """Without `Progress`, all the time in the user's code counts, but for what a restart is known to repeat."""
        if not self._has_progress:
            self.stop(now)
            if self._checkpoint_at is not None:
                self._discard_from(self._checkpoint_at)
            self._since = now

    def resume(self, event: events.ProgressResumed, now: float) -> None:
        self.stop(now)
        if event.source == "loop":  # only its optimizer was seen, so more may have been lost
            self.is_exact = False
            if event.seconds_lost is not None:
                self._discard_from(now - event.seconds_lost)
        elif not self._has_progress or (event.source == "start" and event.seconds_lost is None):
            self._has_progress = self.is_exact = True
            self._spans, self._older_s = [], 0.0
        elif event.seconds_lost is not None:
            self._discard_from(now - event.seconds_lost)
        else:
            self.is_exact = False
        self._since = now

    def stop(self, now: float) -> None:
        if self._since is not None:
            self._spans.append((self._since, self._end(self._since, now)))
        self._since = self.stalled_at = None
        if len(self._spans) > _KEPT_SPANS:
            start, end = self._spans.pop(0)
            self._older_s += end - start

    def _end(self, start: float, now: float) -> float:
        return now if self.stalled_at is None else max(start, self.stalled_at)

    def _discard_from(self, then: float) -> None:
        self._spans = [(start, min(end, then)) for start, end in self._spans if start < then]


class RunState(Struct):
    start: events.RunStarted
    state: str = "running"
    error: str = ""
    launch: events.Launched | None = None
    last_event: float = 0.0
    attempts: list[AttemptState] = []
    workers: dict[int, WorkerStatus] = {}  # of the latest attempt
    incidents: list[Incident] = []
    checkpoints: dict[str, events.CheckpointStored] = {}  # not removed, oldest first; the best is never dropped
    checkpoints_saved: int = 0
    warnings: list[tuple[float, str]] = []
    wrong: list[events.Wrong] = []
    leader: events.MetricsReported | None = None  # the last of the lowest rank that reports; it stands for the run
    goodput: Goodput = field(default_factory=Goodput)
    stuck: events.Stuck | None = None  # these five are of the latest attempt
    steps: events.Steps | None = None
    usage: events.UsageMeasured | None = None
    _host_usage: dict[str, tuple[float, events.HostUsage]] = {}
    _pace: list[tuple[float, int]] = []  # the time and number of the leader's last reports
    _has_phases: bool = False

    @classmethod
    def begun(cls, start: events.RunStarted) -> RunState:
        return cls(start, last_event=start.time, attempts=[AttemptState(0, start.workers, [Span(START, start.time)])])

    @property
    def last_failure(self) -> Incident | None:
        return next((incident for incident in reversed(self.incidents) if incident.kind != RESIZED), None)

    @property
    def attempt(self) -> AttemptState:
        return self.attempts[-1]

    @property
    def phase(self) -> str:
        return self.attempt.phases[-1].phase

    @property
    def is_live(self) -> bool:
        return self.state == "running"

    @property
    def may_be_live(self) -> bool:
        return self.state in ("running", "unknown")

    @property
    def is_only_watched(self) -> bool:
        """Another launcher runs the job."""
        return self.start.engine == "exec"

    @property
    def goodput_share(self) -> float | None:
        """None under another launcher, whose start-up and restarts are not seen whole."""
        if self.is_only_watched or not self.seconds:
            return None
        return self.goodput.seconds(self.last_event) / self.seconds

    @property
    def seconds(self) -> float:
        return self.last_event - self.start.time

    @property
    def last_checkpoint(self) -> events.CheckpointStored | None:
        return next(reversed(self.checkpoints.values()), None)

    @property
    def usage_by_host(self) -> list[tuple[float, events.HostUsage]]:
        """In the order of ranks, each with when it was logged."""
        hosts = dict.fromkeys([*(worker.host for _, worker in sorted(self.workers.items())), *self._host_usage])
        return [self._host_usage[host] for host in hosts if host in self._host_usage]

    @property
    def best_checkpoint(self) -> events.CheckpointStored | None:
        """As `Result` ranks them: of equals, the newer."""
        best = max(reversed(self.checkpoints.values()), key=self._score, default=None)
        return best if best and self._score(best) > -math.inf else None

    @property
    def reports_per_second(self) -> float | None:
        if not self._pace:
            return None
        (began, first), (ended, last) = self._pace[0], self._pace[-1]
        return (last - first) / (ended - began) if ended > began else None

    def apply(self, event: events.Event) -> None:
        if isinstance(event, events.MetricsReported):  # stamped by the worker's clock, which may be wrong
            self.report(event)
            return
        self.advance(event.time)
        match event:
            case events.Launched():
                self.launch = event
            case events.PhaseEntered():
                self._enter_phase(event.name)
            case events.AttemptStarted():
                if event.attempt > self.attempt.number:
                    self._open_attempt(START)
                self.attempt.number, self.attempt.workers = event.attempt, event.workers
                self.workers, self._host_usage = {}, {}
                self.stuck = self.steps = self.usage = None
                self._pace.clear()
            case events.WorkerPlaced():
                self.workers[event.rank] = WorkerStatus(event.rank, event.host, event.addresses, event.device)
            case events.WorkerStarted():
                self._worker(event.rank).pid = event.pid
                self._mark(event.rank, "running")
                if not self._has_phases and self.phase == START:
                    self.attempt.phases.append(Span(TRAIN, self.last_event))
                    self.goodput.train(self.last_event)
            case events.WorkerReturned():
                self._mark(event.rank, "finished")
            case events.WorkerRaised():
                self._mark(event.rank, "raised")
            case events.WorkerExited():
                self._mark(event.rank, _exit_words(event))
            case events.CheckpointStored():
                self._checkpoint(event)
            case events.CheckpointValidated() if saved := self.checkpoints.get(event.name):
                self.checkpoints[event.name] = replace(saved, metrics=saved.metrics | event.metrics)
            case events.CheckpointRemoved():
                self.checkpoints.pop(event.name, None)
            case events.FailureNoted():
                self.goodput.stop(self.last_event)
                if event.rank is not None:
                    self._mark(event.rank, event.kind)
                self._note(event.kind, event.summary, event.rank, event.host, event.detail or "")
                if self.phase != RECOVER:
                    self.attempt.phases.append(Span(RECOVER, self.last_event))
            case events.Resized():
                self._note(RESIZED, f"The number of workers changed to {event.workers}.")
            case events.Recovered() if failure := self.last_failure:
                failure.recovery_seconds = event.seconds
            case events.ProgressResumed():
                self.goodput.resume(event, self.last_event)
                if (failure := self.last_failure) and failure.recovery_seconds is None:
                    failure.resumed_at_step, failure.steps_lost = event.step, event.steps_lost
            case events.Steps():
                self.steps = event
            case events.UsageMeasured():
                self.usage = event
                self._host_usage |= {usage.host: (event.time, usage) for usage in event.hosts}
            case events.Stuck():
                self.stuck, self.goodput.stalled_at = event, event.time - event.seconds
                self._warn(event.time, event.text)
            case events.Wrong():
                self.wrong = [*self.wrong, event][:KEPT]
            case events.Unstuck():
                self.stuck = self.goodput.stalled_at = None
            case events.Stall() | events.Straggler() | events.Slow():
                self._warn(event.time, event.text)
            case events.NoticeGiven() if event.is_warning and all(event.text != text for _, text in self.warnings):
                self._warn(event.time, event.text)  # once, though each attempt repeats it
            case events.RunEnded():
                self.end(event.status, event.error or "")

    def advance(self, now: float) -> None:
        if now > self.last_event:
            span = self.attempts[-1].phases[-1]
            self.last_event, span.seconds = now, now - span.start

    def end(self, state: str, error: str = "") -> None:
        """For a run whose log just stops, its last report is its last sign of life."""
        if state in ("dead", "unknown"):
            self.advance(max((worker.last_report or 0 for worker in self.workers.values()), default=0))
        self.state, self.error = state, error
        if state == "finished":
            self.stuck = None
        if not self.may_be_live:
            self._stop_workers()

    def report(self, event: events.MetricsReported) -> None:
        worker = self._worker(event.rank)
        worker.reports, worker.last_report, worker.metrics = event.report + 1, event.time, event.metrics
        if self.leader is None or event.rank <= self.leader.rank:
            self.leader = event
            self._pace.append((event.time, event.report))
            del self._pace[:-_PACE_REPORTS]

    def _enter_phase(self, name: str) -> None:
        self._has_phases = True
        if name == TRAIN:
            self.goodput.train(self.last_event)
        if self.phase == START:
            self.attempt.phases[-1].phase = name
        elif name == "place":
            self._open_attempt(name)
        else:
            self.attempt.phases.append(Span(name, self.last_event))

    def _open_attempt(self, phase: str) -> None:
        self.goodput.stop(self.last_event)
        self.attempts.append(
            AttemptState(self.attempt.number + 1, self.attempt.workers, [Span(phase, self.last_event)])
        )
        del self.attempts[:-KEPT]
        self._stop_workers()

    def _note(
        self, kind: str, summary: str, rank: int | None = None, host: str | None = None, detail: str = ""
    ) -> None:
        self.incidents.append(Incident(self.last_event, self.attempt.number, kind, summary, rank, host, detail))
        del self.incidents[:-KEPT]

    def _warn(self, then: float, text: str) -> None:
        self.warnings.append((then, text))
        del self.warnings[:-KEPT]

    def _checkpoint(self, event: events.CheckpointStored) -> None:
        self.checkpoints_saved += 1
        self.goodput.checkpoint(self.last_event)
        self.checkpoints.pop(event.name, None)
        self.checkpoints[event.name] = event
        if len(self.checkpoints) > KEPT:
            del self.checkpoints[min(itertools.islice(self.checkpoints.values(), 2), key=self._score).name]

    def _score(self, saved: events.CheckpointStored) -> float:
        return score_of(saved.metrics, self.start.score, self.start.score_order)

    def _worker(self, rank: int) -> WorkerStatus:
        return self.workers.get(rank) or self.workers.setdefault(rank, WorkerStatus(rank))

    def _mark(self, rank: int, state: str) -> None:
        """How a worker's work ended matters more than how its process then did."""
        if (worker := self._worker(rank)).is_active:
            worker.state = state

    def _stop_workers(self) -> None:
        for rank in self.workers:
            self._mark(rank, "stopped")


def _exit_words(event: events.WorkerExited) -> str:
    if event.out_of_memory:
        return "out of memory"
    with contextlib.suppress(ValueError):
        return f"killed by {signal.Signals(-event.code).name}"
    return f"exited with {event.code}"
