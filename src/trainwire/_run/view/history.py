"""A stored run, read from outside its driver."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import socket
import time
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import psutil

from trainwire._run.storage.event_log import LogReader
from trainwire._run.storage.metrics import to_json_safe
from trainwire._run.storage.run_directory import LOCK_FILE, STACKS_REQUEST_FILE
from trainwire._run.view import events, words
from trainwire._run.view.curves import Curves
from trainwire._run.view.events import RunStarted
from trainwire._run.view.state import KEPT, RunState

BULK = ("report", "output")
POLL_S = 0.1
_KEPT_RUNS = 20
# With these mount options, a lock taken on one host does not show on another.
_HOST_ONLY_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"}
_CLOCK_SLACK_S = 2.0
DEADLINE_S = 15.0
_FIRST_STACK_S = 2.0  # a worker sends its first about a second after it starts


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
        if alive := is_alive(self.folder, run.start):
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


# Tells from outside whether a run's driver is alive.


def holds_lock(folder: Path) -> bool | None:
    """None where the file system has no locks. It takes the lock for an instant, and a starting run retries."""
    try:
        with (folder / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False


def is_alive(folder: Path, start: RunStarted) -> bool | None:
    """None where this host cannot tell."""
    held = holds_lock(folder)
    if held:
        return True
    if start.host == socket.gethostname():
        return held is None and _process_lives(start)
    return None if held is None or _locks_stay_on_host(folder) else False


def _process_lives(start: RunStarted) -> bool:
    try:
        process = psutil.Process(start.pid)
        return process.create_time() < start.time + _CLOCK_SLACK_S and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError):
        return False


def _locks_stay_on_host(folder: Path) -> bool:
    real = Path(os.path.realpath(folder))
    above = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    mount = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
    return bool(mount and (mount.fstype.startswith("fuse.") or _HOST_ONLY_LOCKS & set(mount.opts.split(","))))


# What a run printed, replayed from its log.


def transcript(history: History, ranks: Collection[int], follow: bool, as_json: bool) -> Iterator[str | None]:
    """Yields None whenever it has caught up. Raises ValueError for a rank that the run never had."""
    most_workers = 0
    while True:
        for event, record in history.read(skim=["report"]):
            if isinstance(event, events.RunStarted | events.AttemptStarted):
                most_workers = max(most_workers, event.workers)
            if as_json and isinstance(event, events.Log):
                yield _as_json(record)
            elif (not ranks or getattr(event, "rank", None) in ranks) and (line := _line(history, event)):
                yield _as_json(record) if as_json else words.inert(line)
        yield None
        if history.runs and ranks and max(ranks) >= most_workers:
            raise ValueError(f"--rank {max(ranks)}: this run's ranks go from 0 to {most_workers - 1}")
        if not follow or not history.latest.may_be_live:
            return
        time.sleep(POLL_S)


def _line(history: History, event: events.Event) -> str:
    match event:
        case events.Output():
            return f"[{words.speaker(event)}] {event.text}"
        case events.WorkerRaised():
            return "\n".join(f"[rank {event.rank}] {line}" for line in event.traceback.splitlines())
        case events.Notice() | events.Stall() | events.Straggler() | events.Resized() if event.text:
            return f"trainwire: {event.text}"
        case events.Slow() | events.Stuck() | events.Unstuck() | events.Resumed() if event.text:
            return f"trainwire: {event.text}"
        case events.RunStarted() if len(history.runs) > 1:
            return f"trainwire: run again at {words.moment(event.time)}"
        case events.RunEnded():
            return f"trainwire: {event.status}" + (f": {event.error}".partition("\n")[0] if event.error else "")
    return ""


def _as_json(record: dict[str, Any]) -> str:
    return json.dumps(to_json_safe(record))


# Asks a live run where its ranks are: by a file in its directory, which the driver answers in the log.


class NoAnswerError(Exception):
    """The run cannot say where its ranks are."""


def ask_for_stacks(history: History) -> events.Stacks:
    if not history.latest.may_be_live:
        raise NoAnswerError(f"the run is {history.latest.state}, so it has no stacks")
    stacks, deadline = _ask(history), time.monotonic() + _FIRST_STACK_S
    with contextlib.suppress(NoAnswerError):
        while not _is_complete(stacks) and time.monotonic() < deadline:
            stacks = _ask(history)
    return stacks


def _is_complete(stacks: events.Stacks) -> bool:
    return all(rank.get("frames") or rank.get("state") != "running" for rank in stacks.ranks)


def _ask(history: History) -> events.Stacks:
    request, deadline = history.folder / STACKS_REQUEST_FILE, time.monotonic() + DEADLINE_S
    try:
        request.touch()
    except OSError as error:
        raise NoAnswerError(f"cannot ask for stacks, which needs to write {request}: {error.strerror}") from None
    while history.latest.may_be_live and time.monotonic() < deadline:
        time.sleep(POLL_S)
        if answers := [event for event, _ in history.read() if isinstance(event, events.Stacks)]:
            return answers[-1]  # the driver has removed the file, and one that is there now is another shell's
    with contextlib.suppress(OSError):
        request.unlink()
    if not history.latest.may_be_live:
        raise NoAnswerError("the run ended before it gave its stacks")
    raise NoAnswerError(
        f"the driver (process {history.latest.start.pid}) gave no stacks within {DEADLINE_S:g} s. "
        "It may be stopped, or its workers may not have started yet."
    )
