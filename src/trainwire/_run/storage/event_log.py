"""The run's record: one JSON object a line, only ever appended to. docs/formats.md has the format."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from trainwire._run.storage.metrics import NON_FINITE, from_json_safe, to_json_safe

FORMAT = 1
BLOCK_BYTES = 1 << 18
NON_FINITE_KEY = NON_FINITE.encode()
UNPRINTED = ("stacks", "steps")  # the entries whose `text` is not said on the terminal too

_MAX_HEADER_BYTES = 4096
_LINES_PER_WRITE = 1000
_MAX_HELD_LINES = 1000
_LOOK_EVERY_BYTES = 1 << 14
# Each kind of entry gives way once the disk has less room left than so many times the log's size.
_ROOM_NEEDED = {"output": 9, "report": 4, "usage": 4, "steps": 4, "stacks": 4}
_decode = msgspec.json.Decoder().decode
_encode_slowly = json.JSONEncoder(allow_nan=False).encode


class EventLog:
    """It gives way to checkpoints on a disk that fills up, and raises nothing if it cannot be written."""

    def __init__(self, path: Path) -> None:
        self.listeners: list[Callable[[dict[str, Any]], None]] = []
        self.flushes_itself = True  # if not, `append` never waits for the disk
        self.checkpoint_bytes = 0  # the room that storing one takes
        self.trouble = ""  # why entries have first been left out
        self._unwritten: deque[bytes] = deque()
        self._held: list[bytes] = []  # rare entries that could not be written, for another try
        self._left_out = 0
        self._look_at_size = 0
        self._writing = threading.Lock()
        self._file = path.open("a+b", buffering=0)
        self._size = self._file.seek(0, os.SEEK_END)
        self._is_in_mid_line = bool(self._size) and os.pread(self._file.fileno(), 1, self._size - 1) != b"\n"
        if not self._size:
            try:
                self._write([_line("log", format=FORMAT)])
            except OSError:
                self._file.close()
                raise

    def append(self, event: str, at: float | None = None, **fields: Any) -> None:
        record = {"event": event, "time": _rounded(at or time.time()), **fields}
        self._unwritten.append(_encode(record) + b"\n")
        if self.flushes_itself and self.backlog > _LINES_PER_WRITE:
            self.flush()
        for listener in self.listeners:
            listener(record)

    @property
    def backlog(self) -> int:
        return len(self._unwritten)

    def flush(self, is_last: bool = False) -> None:
        """From any thread."""
        with self._writing:
            lines, self._held = self._held + [self._unwritten.popleft() for _ in range(self.backlog)], []
            if not (lines or is_last):
                return
            if giving_way := self._kinds_that_give_way(sum(map(len, lines))):
                lines = self._without(giving_way, lines, "its disk is nearly full")
            if self._left_out and (is_last or not giving_way):
                lines.insert(0, _line("gap", entries=self._left_out))
                self._left_out = 0
            try:
                self._write(lines)
            except OSError as error:
                self._hold(lines, error.strerror or str(error))

    def close(self) -> None:
        with self._file:
            if self.backlog or self._held or self._left_out:
                self.flush(is_last=True)

    def _write(self, lines: list[bytes]) -> None:
        """If it raises, the file ends with a whole line, and `lines` holds the others."""
        data, written = b"\n" * self._is_in_mid_line + b"".join(lines), 0
        try:
            while written < len(data):
                written += self._file.write(memoryview(data)[written:])
            self._is_in_mid_line = False
        except OSError:
            whole = data.rfind(b"\n", 0, written) + 1
            del lines[: data.count(b"\n", self._is_in_mid_line, whole)]
            if written:
                self._is_in_mid_line = written > whole
                with contextlib.suppress(OSError):
                    self._file.truncate(self._size + whole)
                    written, self._is_in_mid_line = whole, False
            raise
        finally:
            self._size += written

    def _hold(self, lines: list[bytes], cause: str) -> None:
        self.trouble = self.trouble or cause
        if lines and lines[0].startswith(_prefix("gap")):
            self._left_out += _decode(lines.pop(0))["entries"]
        rare = self._without(_ROOM_NEEDED, lines, cause)
        self._held = rare[-_MAX_HELD_LINES:]
        self._left_out += len(rare) - len(self._held)

    def _without(self, kinds: Collection[str], lines: list[bytes], cause: str) -> list[bytes]:
        prefixes = tuple(map(_prefix, kinds))
        kept = [line for line in lines if not line.startswith(prefixes)]
        if len(kept) < len(lines):
            self._left_out += len(lines) - len(kept)
            self.trouble = self.trouble or cause
        return kept

    def _kinds_that_give_way(self, more: int) -> list[str]:
        size = self._size + more
        if size < self._look_at_size:
            return []
        try:
            disk = os.fstatvfs(self._file.fileno())
        except OSError:
            return []
        free = disk.f_bavail * disk.f_frsize - more
        # Beside a large checkpoint, a small log makes no difference.
        is_in_the_way = 100 * size > self.checkpoint_bytes > free / 1.1
        kinds = [kind for kind, times in _ROOM_NEEDED.items() if is_in_the_way or free < times * size]
        if not disk.f_blocks or not kinds:  # some mounts give no size
            self._look_at_size = size + _LOOK_EVERY_BYTES
            return []
        self._look_at_size = 0
        return kinds


class LogReader:
    """Reads a log that may still be growing. Each read goes on where the last one stopped.

    Reading raises ValueError for a file that is not our log, or is newer.
    """

    def __init__(self, path: Path, offset: int = 0) -> None:
        """`offset` is where a line begins."""
        self.offset = offset
        self._path = path

    def read(self, kinds: Collection[str] = ()) -> Iterator[dict[str, Any]]:
        """Only events of these `kinds`, if any are given. It skips a line that a crash tore."""
        # Searching for a name costs far less than parsing, and names that begin alike need one search.
        names = {f'"{kind.partition("_")[0]}'.encode() for kind in kinds}
        for block in self.blocks():
            if not kinds or any(name in block for name in names):
                records = filter(None, map(parse_line, lines_of(block)))
                yield from (record for record in records if not kinds or record["event"] in kinds)

    def blocks(self, end: float = math.inf) -> Iterator[bytes]:
        """Whole lines, many at a time. `end` is where a line begins."""
        with self._path.open("rb") as file:
            if not self.offset and (header := file.readline(_MAX_HEADER_BYTES)):
                self._check_header(header)
            file.seek(self.offset)
            while block := file.read(int(min(BLOCK_BYTES, end - self.offset))):
                if not block.endswith(b"\n") and file.tell() < end:
                    block += file.readline()
                last = block[block.rfind(b"\n") + 1 :]
                if is_unfinished := bool(last) and not parse_line(last):  # the writer is in mid-line
                    block = block.removesuffix(last)
                self.offset += len(block)
                if block:
                    yield block
                if is_unfinished:
                    return

    def _check_header(self, line: bytes) -> None:
        if not json.detect_encoding(line).startswith("utf-8"):
            raise ValueError(f"{self._path} is not in UTF-8, as a trainwire event log is")
        record = parse_line(line)
        if not record or record["event"] != "log":
            raise ValueError(f"{self._path} is not a trainwire event log")
        if record.get("format") != FORMAT:
            raise ValueError(f"{self._path} has format {record.get('format')!r}, and this trainwire reads {FORMAT}")


def read_events(path: Path, kinds: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """Skips a line that a crash tore. Raises ValueError for a file that is not our log, or is newer."""
    return LogReader(path).read(kinds)


def lines_of(block: bytes) -> list[bytes]:
    return io.BytesIO(block).readlines()


def parse_line(line: bytes) -> dict[str, Any] | None:
    """None for a damaged one."""
    try:
        try:
            record = _decode(line)
        except ValueError:  # msgspec is several times faster, but refuses a lone surrogate and a byte order mark
            record = json.loads(line)
        if NON_FINITE_KEY in line:
            record = from_json_safe(record)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("event"), str) else None


def _line(event: str, **fields: Any) -> bytes:
    return _encode({"event": event, "time": _rounded(time.time()), **fields}) + b"\n"


def _rounded(seconds: float) -> float:
    return (seconds * 1e6 + 0.5) // 1 / 1e6  # to microseconds; `round` would go through text, which is slow


def _prefix(event: str) -> bytes:
    """With which the lines of that event begin."""
    return _encode({"event": event})[:-1]


def _encode(record: dict[str, Any]) -> bytes:
    """msgspec is several times faster, but writes NaN as null, and leaves characters that some take for line ends."""
    try:
        line = msgspec.json.encode(record)
        if line.isascii() and b"null" not in line:
            return msgspec.json.format(line, indent=0)
    except (TypeError, ValueError, OverflowError):
        pass
    try:
        return _encode_slowly(record).encode()
    except ValueError:
        return _encode_slowly(to_json_safe(record)).encode()
