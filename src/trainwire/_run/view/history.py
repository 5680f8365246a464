"""A stored run, read from outside its driver: how it stands, what it printed, and where its ranks are."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import socket
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from trainwire._run.storage.event_log import LogReader, lines_of, parse_line, read_events
from trainwire._run.storage.metrics import to_json_safe
from trainwire._run.storage.run_directory import LOCK_FILE, STACKS_REQUEST_FILE
from trainwire._run.view import events, words
from trainwire._run.view.curves import Curves
from trainwire._run.view.events import RunStarted
from trainwire._run.view.state import KEPT, RunState
from trainwire._run.view.summary import Summarizer, rank_bit

POLL_S = 0.1
# With these mount options, a lock taken on one host does not show on another.
_HOST_ONLY_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"}
_CLOCK_SLACK_S = 2.0
DEADLINE_S = 15.0
_FIRST_STACK_S = 2.0  # a worker sends its first about a second after it starts


class LoggedEvent(NamedTuple):
    offset: int
    event: events.Event
    line: bytes


class History:
    """Every run that one log holds. Reading raises ValueError, with the cause, for a log that cannot be read."""

    def __init__(self, log: Path) -> None:
        self.log = log
        self.folder = log.parent
        self._summarizer = Summarizer(log)
        self.summary = self._summarizer.summary
        self._is_as_logged = True  # until the clock, or the driver's death, has changed the latest run's state

    @property
    def runs(self) -> list[RunState]:
        return self.summary.runs

    @property
    def latest(self) -> RunState:
        if not self.runs:
            raise ValueError(f"{self.log} records no run yet")
        return self.runs[-1]

    @property
    def curves(self) -> Curves:
        return self.summary.curves

    @property
    def damaged_lines(self) -> int:
        return self.summary.damaged_lines

    @property
    def is_replaced(self) -> bool:
        """Whether the file is gone, or is another log than the one that was read."""
        return self._summarizer.is_log_replaced

    def catch_up(self) -> History:
        self._fold()
        if not self.runs or not (run := self.latest).is_live:
            return self
        self._is_as_logged = False
        if alive := is_alive(self.folder, run.start):
            run.advance(time.time())
            return self
        self._fold()  # it may have ended in good order since
        if run.is_live:
            run.end("unknown" if alive is None else "dead")
        return self

    def news(self) -> Iterator[events.Event]:
        """Catches up, and gives what has come since the last time."""
        start = self.summary.offset
        return (logged.event for logged in self._events(start, self.catch_up().summary.offset))

    def printed(self, ranks: Collection[int], start: int = 0, backwards: bool = False) -> Iterator[LoggedEvent]:
        """The events that may have printed something, of these `ranks` if any are given, as far as it has caught up."""
        sections, wanted = self.summary.sections, sum({rank_bit(rank) for rank in ranks}) or ~0
        ends = [*(section.start for section in sections[1:]), self.summary.offset]
        spans = [
            (max(section.start, start), end)
            for section, end in zip(sections, ends, strict=False)
            if section.printers & wanted and end > start
        ]
        order = -1 if backwards else 1
        for span in spans[::order]:
            for logged in list(self._events(*span))[::order]:
                is_wanted = not ranks or getattr(logged.event, "rank", None) in ranks
                if is_wanted and logged.offset != self.summary.first_run_at:  # which is not "run again"
                    yield logged

    def last_output(self) -> list[events.OutputLine]:
        """Of the latest run."""
        printed = (logged.event for logged in self.printed((), self.summary.latest_run_at, backwards=True))
        return list(itertools.islice((event for event in printed if isinstance(event, events.OutputLine)), KEPT))[::-1]

    def _fold(self) -> None:
        with self._reading():
            self._summarizer.catch_up()
        if self._is_as_logged:
            self._summarizer.save_if_due()

    def _events(self, offset: int, end: int) -> Iterator[LoggedEvent]:
        with self._reading():
            for line in itertools.chain.from_iterable(map(lines_of, LogReader(self.log, offset).blocks(end))):
                try:
                    event = events.decode(line)
                except ValueError:  # the summary has counted it
                    event = None
                if event:
                    yield LoggedEvent(offset, event, line)
                offset += len(line)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ValueError(f"cannot read {self.log}: {error.strerror}") from None


def glance(log: Path) -> RunState | str:
    """The latest run, or why it cannot be read."""
    try:
        return History(log).catch_up().latest
    except ValueError as error:
        return str(error)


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
    """Whether a run's driver is. None where this host cannot tell."""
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


def transcript(
    history: History, ranks: Collection[int], follow: bool, as_json: bool = False, tail: int | None = None
) -> Iterator[str | None]:
    """What a run printed. Yields None whenever it has caught up. Raises ValueError for a rank that it never had."""
    summary = history.catch_up().summary
    if history.runs and ranks and max(ranks) >= summary.most_workers:
        raise ValueError(f"--rank {max(ranks)}: this run's ranks go from 0 to {summary.most_workers - 1}")
    if as_json and summary.offset:
        yield json.dumps(to_json_safe(next(read_events(history.log))))
    if tail is None:
        yield from _texts(history.printed(ranks), as_json)
    else:
        texts = _texts(history.printed(ranks, backwards=True), as_json)
        lines = (line for text in texts for line in reversed(text.split("\n")))
        yield from reversed(list(itertools.islice(lines, tail)))
    yield None
    while follow and history.latest.may_be_live:
        time.sleep(POLL_S)
        start = summary.offset
        yield from _texts(history.catch_up().printed(ranks, start), as_json)
        yield None


def _texts(logged: Iterable[LoggedEvent], as_json: bool) -> Iterator[str]:
    for _, event, line in logged:
        if text := words.printed(event):
            yield json.dumps(to_json_safe(parse_line(line))) if as_json else words.inert(text)


class NoAnswerError(Exception):
    """The run cannot say where its ranks are."""


def ask_for_stacks(history: History) -> events.Stacks:
    """By a file in the run's directory, which the driver answers in the log."""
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
        if answers := [event for event in history.news() if isinstance(event, events.Stacks)]:
            return answers[-1]  # the driver has removed the file, and one that is there now is another shell's
    with contextlib.suppress(OSError):
        request.unlink()
    if not history.latest.may_be_live:
        raise NoAnswerError("the run ended before it gave its stacks")
    raise NoAnswerError(
        f"the driver (process {history.latest.start.pid}) gave no stacks within {DEADLINE_S:g} s. "
        "It may be stopped, or its workers may not have started yet."
    )
