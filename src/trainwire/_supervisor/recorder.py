"""Puts what happens into the run's log and onto the terminal."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from trainwire._agent.protocol import events
from trainwire._background import InOrder
from trainwire._net.explain.words import listing
from trainwire._run.storage.event_log import UNPRINTED
from trainwire._run.storage.files import manifest_totals
from trainwire._run.storage.index import Entry
from trainwire._run.storage.metrics import numbers_in
from trainwire._run.storage.paths import write_atomically
from trainwire._run.storage.run_directory import LOG_FILE, STACKS_REQUEST_FILE, RunDirectory
from trainwire._run.view.console import Console
from trainwire._run.view.summary import SummaryKeeper
from trainwire._run.view.usage_log import UsageLog
from trainwire._supervisor.debugging import DebuggerPrompts
from trainwire._supervisor.resumptions import Resumptions

_LAST_LINES = 15
_WRITE_EVERY_S = 0.01
_LOOK_EVERY_S = 0.5
_LAST_SAVE_S = 3.0
_MAX_BACKLOG = 100_000  # lines


class Recorder:
    """Any thread may call it. Only threads of its own touch the run directory, whose mount may hang."""

    def __init__(self, run: RunDirectory, console: Console, score: str | None) -> None:
        self.return_value: bytes | None = None
        self.last_metrics: dict[str, Any] | None = None
        self._log = run.log
        self._folder = run.path
        self._saving = InOrder()
        self._summary = SummaryKeeper(run.path / LOG_FILE)
        self._console = console
        self._score = score
        self._has_reports = False
        self._logged = itertools.count()
        self.prompts = DebuggerPrompts(self._prompt, self.notify)
        self.resumptions = Resumptions()
        self._usage = UsageLog(self.note, 0)
        self._last_lines: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_LAST_LINES))
        self.lock = threading.RLock()  # the loop holds it around each batch of `record` and `record_report`
        self.wants_stacks = False  # `trainwire status --stacks` has asked
        self._due = threading.Event()
        self._is_closed = False
        self._writing_since: float | None = None
        self._log.flushes_itself = False
        self.leave_room(max((manifest_totals(entry.files)[1] for entry in run.checkpoints.entries[-1:]), default=0))
        threading.Thread(target=self._keep_writing, args=(run,), name="trainwire-log", daemon=True).start()

    @property
    def stuck_s(self) -> float:
        since = self._writing_since
        return 0.0 if since is None else time.monotonic() - since

    @property
    def is_behind(self) -> bool:
        return self._log.backlog > _MAX_BACKLOG

    def notify(self, text: str) -> None:
        self.note("notice", text=text)

    def note(self, event: str, /, **fields: Any) -> None:
        """Its `text` is said on the terminal too, but for the full stacks and the running figures."""
        with self.lock:
            if event == "attempt_started":
                self._last_lines.clear()
                self._logged = itertools.count()
            elif event in ("failure", "run_ended"):
                self._usage.flush()
                self.prompts.forget()
            if "text" in fields and event not in UNPRINTED:
                self._console.notify(fields["text"])
            self._log.append(event, None, **fields)
        self._due.set()

    def expect_hosts(self, count: int) -> None:
        self._usage = UsageLog(self.note, count)

    def save(self, name: str, data: bytes) -> None:
        """A file beside the log. Like the log, it is left out if it cannot be written."""
        self._saving.submit(lambda: write_atomically(self._folder / name, data))

    def leave_room(self, checkpoint_bytes: int) -> None:
        self._log.checkpoint_bytes = checkpoint_bytes

    def record_report(self, rank: int, report: events.Reported) -> None:
        if report.is_automatic:
            return
        self._has_reports = True
        self._log.append("report", report.time, rank=rank, report=report.index, metrics=report.metrics)
        if rank == 0:
            self.last_metrics = report.metrics

    def record(self, rank: int | None, host: str, event: events.Event) -> None:
        log = self._log
        match event:
            case events.Output():
                self._console.show(speaker := _speaker(rank, host), event)
                if not event.transient:
                    log.append("output", rank=rank, host=host, stream=event.stream, text=event.text)
                    if not event.text.startswith("frame #"):  # PyTorch's C++ stack would push its error out
                        self._last_lines[speaker].append(event.text)
            case events.Logged() if not self._has_reports:  # a job that reports has chosen what to show
                log.append("report", event.time, rank=rank, report=next(self._logged), metrics=event.metrics)
            case events.Usage():
                self._usage.hear(host, event)
            case events.Annotated():
                self.notify(f"rank {rank} notes {event.text}")
            case events.Said():
                self.notify(event.text)
            case events.Resumed():
                self.note("resumed", **self.resumptions.hear_resumed(event))
            case events.Stepped() if fields := self.resumptions.hear_stepped(event):
                self.note("resumed", **fields)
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
        if self._score and not (entry.validation or entry.series) and self._score not in numbers_in(entry.metrics):
            known = listing([repr(name) for name in numbers_in(entry.metrics)]) or "none"
            self.notify(
                f"warning: {entry.name} has no number under {self._score!r} (checkpoint_score_attribute); it has "
                f"{known}. It ranks last, and until a checkpoint has that number, none is deleted."
            )
            self._score = None  # once is enough

    def flush(self) -> None:
        if self._log.backlog:
            self._due.set()
        with self.lock:
            self._console.refresh()

    def close(self) -> None:
        self._is_closed = True
        self._due.set()
        self._summary.close()
        futures.wait(filter(None, [self._saving.last]), _LAST_SAVE_S)

    def last_lines(self, rank: int | None, host: str) -> tuple[str, ...]:
        return tuple(self._last_lines[_speaker(rank, host)])

    def _prompt(self, speaker: str, text: str | None) -> None:
        with self.lock:
            self._console.prompt(speaker, text)

    def _keep_writing(self, run: RunDirectory) -> None:
        request, has_warned = run.path / STACKS_REQUEST_FILE, False
        while not self._is_closed:
            self._due.clear()
            self._writing_since = time.monotonic()
            with contextlib.suppress(ValueError):  # the log has just been closed
                self._log.flush()
            if self._log.trouble and not has_warned:
                has_warned = True
                self.notify(f"warning: the log in {run.path} leaves entries out: {self._log.trouble}. The job goes on.")
            with contextlib.suppress(OSError):
                if request.exists():
                    request.unlink()
                    self.wants_stacks = True
            self._writing_since = None
            time.sleep(_WRITE_EVERY_S)
            self._due.wait(_LOOK_EVERY_S)


def _speaker(rank: int | None, host: str) -> str:
    return host if rank is None else f"rank {rank}"
