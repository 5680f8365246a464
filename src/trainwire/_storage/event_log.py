"""The run's record: one JSON object a line, only ever appended to. docs/formats.md has the format."""

from __future__ import annotations

import codecs
import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from trainwire._storage.metrics import NON_FINITE, from_json_safe, to_json_safe

FORMAT = 1
UNPRINTED = ("stacks", "steps")  # the entries whose `text` is not said on the terminal too

_MAX_HEADER_BYTES = 4096
_BLOCK_BYTES = 1 << 18
_LINES_PER_WRITE = 1000
_NON_FINITE_KEY = NON_FINITE.encode()
_decode = msgspec.json.Decoder().decode


class EventLog:
    def __init__(self, path: Path) -> None:
        self.listeners: list[Callable[[dict[str, Any]], None]] = []
        self.flushes_itself = True  # if not, `append` never waits for the disk
        self._unwritten: deque[bytes] = deque()
        self._writing = threading.Lock()
        self._file = path.open("a+b")
        if self._file.seek(0, os.SEEK_END) == 0:
            self.append("log", format=FORMAT)
            self.flush()
            return
        self._file.seek(-1, os.SEEK_END)
        if self._file.read(1) != b"\n":  # the last writer was killed in mid-line
            self._file.write(b"\n")

    def append(self, event: str, at: float | None = None, **fields: Any) -> None:
        record = {"event": event, "time": round(at or time.time(), 6), **fields}
        self._unwritten.append(_encode(record) + b"\n")
        if self.flushes_itself and self.backlog > _LINES_PER_WRITE:
            self.flush()
        for listener in self.listeners:
            listener(record)

    @property
    def backlog(self) -> int:
        return len(self._unwritten)

    def flush(self) -> None:
        """From any thread."""
        with self._writing:
            self._file.write(b"".join([self._unwritten.popleft() for _ in range(self.backlog)]))
            self._file.flush()

    def close(self) -> None:
        with self._file:
            if self.backlog:
                self.flush()


class LogReader:
    """Reads a log that may still be growing. Each `read` goes on where the last one stopped."""

    def __init__(self, path: Path) -> None:
        self.damaged_lines = 0
        self._path = path
        self._offset = 0
        self._header = b""

    def is_replaced(self) -> bool:
        """Whether the file is gone, or is another log than the one that was read. Each header has its own time."""
        try:
            with self._path.open("rb") as file:
                return file.read(len(self._header)) != self._header
        except OSError:
            return True

    def read(self, skim: Collection[str] = ()) -> Iterator[dict[str, Any]]:
        """Raises ValueError for a file that is not our log, or is newer.

        Far from the log's end, an event named in `skim` is left out where its rank soon has another of that name.
        """
        prefixes = tuple(_encode({"event": name})[:-1] for name in skim)
        with self._path.open("rb") as file:
            if not self._offset and (header := file.readline(_MAX_HEADER_BYTES)):
                record = self._check_header(header)
                self._header, self._offset = header, len(header)
                yield record
            tail = file.seek(0, os.SEEK_END) - _BLOCK_BYTES
            file.seek(self._offset)
            while lines := file.readlines(_BLOCK_BYTES):
                if is_unfinished := not lines[-1].endswith(b"\n") and not _parse(lines[-1]):
                    lines.pop()  # the writer is in mid-line
                self._offset += sum(map(len, lines))
                for line in _skimmed(lines, prefixes) if prefixes and self._offset < tail else lines:
                    if event := _parse(line):
                        yield event
                    else:
                        self.damaged_lines += not line.isspace()
                if is_unfinished:
                    return

    def _check_header(self, line: bytes) -> dict[str, Any]:
        if not json.detect_encoding(line).startswith("utf-8"):
            raise ValueError(f"{self._path} is not in UTF-8, as a trainwire event log is")
        record = _parse(line.removeprefix(codecs.BOM_UTF8))
        if not record or record["event"] != "log":
            raise ValueError(f"{self._path} is not a trainwire event log")
        if record.get("format") != FORMAT:
            raise ValueError(f"{self._path} has format {record.get('format')!r}, and this trainwire reads {FORMAT}")
        return record


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    """Skips a line that a crash tore. Raises ValueError for a file that is not our log, or is newer."""
    return LogReader(path).read()


def _encode(record: dict[str, Any]) -> bytes:
    """msgspec is several times faster, but writes NaN as null, and leaves characters that some take for line ends."""
    try:
        line = msgspec.json.encode(record)
        if line.isascii() and b"null" not in line:
            return msgspec.json.format(line, indent=0)
    except (TypeError, ValueError, OverflowError):
        pass
    return json.dumps(to_json_safe(record), allow_nan=False).encode()


def _skimmed(lines: list[bytes], prefixes: tuple[bytes, ...]) -> list[bytes]:
    seen: set[bytes] = set()
    kept = []
    for line in reversed(lines):
        if not line.startswith(prefixes):
            seen.clear()
        elif len(parts := line.split(b",", 3)) == 4:  # the name, the time, the rank and the rest
            if (key := parts[0] + parts[2]) in seen:
                continue
            seen.add(key)
        kept.append(line)
    return kept[::-1]


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        try:
            record = _decode(line)
        except ValueError:  # msgspec is several times faster, but refuses text with a lone surrogate
            record = json.loads(line)
        if _NON_FINITE_KEY in line:
            record = from_json_safe(record)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("event"), str) else None
