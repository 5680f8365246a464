"""What the views need of a log, folded up to some line, and the file that saves the next reader from folding it again.

That file is only a cache. If it is missing, damaged, of another format or of another log, the log is read whole.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import threading
import time
import zlib
from pathlib import Path

import msgspec

from trainwire._run.storage.event_log import BLOCK_BYTES, LogReader, lines_of
from trainwire._run.storage.paths import write_atomically
from trainwire._run.storage.run_directory import LOG_FILE, SUMMARY_FILE
from trainwire._run.view import events, words
from trainwire._run.view.curves import Curves
from trainwire._run.view.state import RunState

FORMAT = 3  # raise it whenever the same log would fold into something else
_KEPT_RUNS = 20
_RANK_BITS = 63
_MARK_BYTES = 4096
_SAVE_EVERY_BYTES = 1 << 20
_SAVE_EVERY_SIZES = 4  # of the file itself, so that a large one is written rarely
_KEEP_EVERY_S = 0.5  # and for so long at most, since the driver has more urgent work
_LAST_SAVE_S = 1.0


def rank_bit(rank: int | None) -> int:
    return 1 << (_RANK_BITS if rank is None else rank % _RANK_BITS)


class LogSection(msgspec.Struct, array_like=True):
    """Lines that are read together. It ends where the next begins."""

    start: int
    printers: int = 0  # the `rank_bit` of all that `trainwire logs` prints of it


class LogSummary(msgspec.Struct):
    offset: int = 0  # how many of the log's bytes it covers
    runs: list[RunState] = []
    curves: Curves = msgspec.field(default_factory=Curves)
    sections: list[LogSection] = []
    first_run_at: int = 0  # offsets
    latest_run_at: int = 0
    most_workers: int = 0
    damaged_lines: int = 0
    _earlier_reports: int = 0  # rank 0's, before the latest attempt

    @property
    def first_rank_reports(self) -> int:
        """Through all runs, with those that a `gap` has left out."""
        first = self.runs[-1].workers.get(0) if self.runs else None
        return self._earlier_reports + (first.reports if first else 0)

    def add(self, block: bytes) -> None:
        if not self.sections or self.offset - self.sections[-1].start >= BLOCK_BYTES:
            self.sections.append(LogSection(self.offset))
        printers: set[int | None] = set()
        for line in lines_of(block):
            try:
                event = events.decode(line)
            except ValueError:
                event, self.damaged_lines = None, self.damaged_lines + 1
            if type(event) is events.OutputLine:  # most of a long log is of these two kinds
                printers.add(event.rank)
                if self.runs:
                    self.runs[-1].advance(event.time)
            elif type(event) is events.MetricsReported:
                self.curves.report(event)
                if self.runs:
                    self.runs[-1].report(event)
            elif event:
                self._apply(event)
                if words.printed(event):
                    printers.add(getattr(event, "rank", None))
            self.offset += len(line)
        for rank in printers:
            self.sections[-1].printers |= rank_bit(rank)

    def _apply(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted | events.AttemptStarted):
            self.most_workers = max(self.most_workers, event.workers)
            self._earlier_reports = self.first_rank_reports
        if isinstance(event, events.RunStarted):
            self._begin_run(event)
        elif self.runs:
            self.runs[-1].apply(event)
        self.curves.apply(event)

    def _begin_run(self, start: events.RunStarted) -> None:
        run = RunState.begun(start)
        if self.runs:
            before = self.runs[-1]
            run.checkpoints, before.checkpoints = before.checkpoints, {}
            if before.is_live:
                before.end("dead")
        self.runs = [*self.runs, run][-_KEPT_RUNS:]
        self.first_run_at, self.latest_run_at = self.first_run_at or self.offset, self.offset


class _SummaryHeader(msgspec.Struct):
    format: int
    crc: int  # of the rest of the file
    log_mark: int


class Summarizer:
    """Raises OSError or ValueError only for the log itself."""

    def __init__(self, log: Path) -> None:
        self.summary = LogSummary()
        self._log = log
        self._file = log.with_name(SUMMARY_FILE) if log.name == LOG_FILE else None
        self._mark = 0
        self._save_at = _SAVE_EVERY_BYTES
        with contextlib.suppress(OSError, ValueError, RecursionError):
            self._load()

    @property
    def is_log_replaced(self) -> bool:
        try:
            return self._mark != _mark_of(self._log, self.summary.offset)
        except OSError:
            return True

    def catch_up(self, most_seconds: float = math.inf) -> None:
        deadline = time.monotonic() + most_seconds
        for block in LogReader(self._log, self.summary.offset).blocks():
            self.summary.add(block)
            if time.monotonic() > deadline:
                break
        self._mark = _mark_of(self._log, self.summary.offset)

    def save_if_due(self) -> None:
        """A short log needs no file, and the directory of another user gets none from us."""
        if not self._file or self.summary.offset < self._save_at:
            return
        with contextlib.suppress(OSError, ValueError, RecursionError):
            if os.access(self._log, os.W_OK) and self._log.stat().st_uid == os.geteuid():
                # Python's own JSON holds all that a log can: NaN, integers of any size and lone surrogates.
                body = json.dumps(msgspec.to_builtins(self.summary, str_keys=True), separators=(",", ":")).encode()
                self._put_off_saving(len(body))
                header = msgspec.json.encode(_SummaryHeader(FORMAT, zlib.crc32(body), self._mark))
                write_atomically(self._file, header + b"\n" + body, like=self._log)

    def _load(self) -> None:
        if not self._file:
            return
        line, _, body = self._file.read_bytes().partition(b"\n")
        header = msgspec.json.decode(line, type=_SummaryHeader)
        if header.format == FORMAT and header.crc == zlib.crc32(body):
            summary = msgspec.convert(json.loads(body), LogSummary, str_keys=True)
            if header.log_mark == _mark_of(self._log, summary.offset):
                self.summary, self._mark = summary, header.log_mark
                self._put_off_saving(len(body))

    def _put_off_saving(self, size: int) -> None:
        self._save_at = self.summary.offset + max(_SAVE_EVERY_BYTES, _SAVE_EVERY_SIZES * size)


def _mark_of(log: Path, offset: int) -> int:
    """Tells apart the first `offset` bytes of two logs, by their beginning and their end. Each line has its time."""
    size = min(offset, _MARK_BYTES)
    with log.open("rb") as file:
        return zlib.crc32(os.pread(file.fileno(), size, 0) + os.pread(file.fileno(), size, offset - size))


class SummaryKeeper:
    """Keeps the file of a live run close behind its log, from a thread. The next reader folds what is left."""

    def __init__(self, log: Path) -> None:
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep, args=(log,), name="trainwire-summary", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_LAST_SAVE_S)

    def _keep(self, log: Path) -> None:
        summarizer = None
        while not self._closed.wait(_KEEP_EVERY_S):
            with contextlib.suppress(OSError, ValueError):  # the log's writer says what is wrong with the disk
                if log.stat().st_size >= _SAVE_EVERY_BYTES:
                    if not summarizer or summarizer.is_log_replaced:
                        summarizer = Summarizer(log)
                    summarizer.catch_up(_KEEP_EVERY_S)
                    summarizer.save_if_due()
