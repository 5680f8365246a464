"""Prints without waiting for the reader, who may be slow, stalled as `less` is, or gone.

A slow reader loses nothing: `is_behind` has the workers wait for it. One that has stalled loses the workers' lines
past a limit, and the job goes on. So does a file that would take the room that checkpoints need.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import io
import os
import select
import stat
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TextIO

_BEHIND_BYTES = 2 << 20
_STALLED_BYTES = 16 << 20
_MAX_BYTES = 128 << 20  # what is on its way from many hosts, and what workers print while they save after a signal
_STALLED_S = 5.0
_AFTER_SIGNAL_S = 2.0
_IDLE_S = 0.2
_GATHER_S = 0.01  # a write for each line would cost a chatty job's driver twice the time
_BATCH_BYTES = 1 << 18
_PAGE_BYTES = 4096
_NO_ROOM = b"trainwire: the workers' lines are left out from here on, while checkpoints need the room on this disk\n"


class _Batch(NamedTuple):
    stream: TextIO
    may_be_left_out: bool
    data: bytearray


class _Outlet:
    """What waits for one pipe, terminal or file. Two streams that lead there keep their order."""

    def __init__(self) -> None:
        self.queued = self.written = 0  # bytes so far
        self.is_abandoned = False  # a signal has ended the wait for it, and it has not moved since
        self._batches: deque[_Batch] = deque()
        self._changed = threading.Condition()
        self._is_serving = False
        self._writing_since: float | None = None
        self._left_out = 0
        self._left_out_of: TextIO | None = None
        self._is_giving_way = False

    @property
    def backlog(self) -> int:
        return self.queued - self.written

    @property
    def is_stalled(self) -> bool:
        since = self._writing_since
        return since is not None and time.monotonic() - since >= _STALLED_S

    def put(self, stream: TextIO, data: bytes, may_be_left_out: bool) -> None:
        with self._changed:
            if self.backlog > (_STALLED_BYTES if may_be_left_out and self.is_stalled else _MAX_BYTES):
                self._left_out, self._left_out_of = self._left_out + data.count(b"\n"), stream
                return
            if may_be_left_out:
                self.mention_gap()
            self._append(stream, data, may_be_left_out)

    def mention_gap(self) -> None:
        with self._changed:
            if self._left_out and self._left_out_of:
                text = f"trainwire: nobody read the output, so {self._left_out:,} lines are left out here. "
                self._append(self._left_out_of, f"{text}`trainwire logs` prints them.\n".encode(), False)
                self._left_out = 0

    def _append(self, stream: TextIO, data: bytes, may_be_left_out: bool) -> None:
        last = self._batches[-1] if self._batches else None
        if not last or last[:2] != (stream, may_be_left_out) or len(last.data) > _BATCH_BYTES:
            self._batches.append(_Batch(stream, may_be_left_out, bytearray()))
            self._changed.notify()
        self._batches[-1].data.extend(data)
        self.queued += len(data)
        if not self._is_serving:
            self._is_serving = True
            threading.Thread(target=self._serve, name="trainwire-print", daemon=True).start()

    def _serve(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._batches, _IDLE_S):
                    self._is_serving = False
                    return
                stream, may_be_left_out, data = self._batches.popleft()
            end = self.written + len(data)
            if may_be_left_out:
                was_giving_way, self._is_giving_way = self._is_giving_way, _is_in_the_way(stream, len(data))
                if self._is_giving_way:
                    data[:] = b"" if was_giving_way else _NO_ROOM
            with contextlib.suppress(Exception):  # a full disk, a reader that has gone, or the user's own stream
                self._write(stream, data)
            self.written, self._writing_since = end, None
            if len(self._batches) < 2:
                time.sleep(_GATHER_S)

    def _write(self, stream: TextIO, data: bytearray) -> None:
        """A real file is written past Python's buffer, whose lock or leftovers would spoil the interpreter's exit."""
        is_plain = type(stream) is io.TextIOWrapper and "write" not in vars(stream)  # W&B replaces it, to keep a copy
        fd = stream.fileno() if is_plain else None
        self._writing_since = time.monotonic()
        with contextlib.suppress(OSError, AttributeError):
            stream.flush()
        while data:
            room = _PAGE_BYTES if fd is None else _room_in(fd)
            lines = bytes(data[: data.rfind(b"\n", 0, room) + 1 or (len(data) if fd is None else room)])
            size = _write_object(stream, lines) if fd is None else _write_file(fd, lines)
            del data[:size]
            self.written, self._writing_since, self.is_abandoned = self.written + size, time.monotonic(), False


class _QueuedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        put(self._stream, text)
        return len(text)

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


_outlets: dict[object, _Outlet] = {}
_known: dict[int, tuple[TextIO, _Outlet | None]] = {}  # by id; holding the stream keeps its id its own
_checkpoint_bytes: dict[int, int] = {}  # by device
_is_in_background = False


def start() -> None:
    """From now on, `put` does not wait in this process."""
    global _is_in_background
    _is_in_background = True
    _known.clear()


def put(stream: TextIO | None, text: str | bytes, may_be_left_out: bool = False) -> None:
    """It raises nothing: a closed stream or an ASCII terminal must not end the training."""
    if not stream:
        return
    try:
        data = text.encode(_encoding_of(stream), "replace") if isinstance(text, str) else text
        stream = stream._stream if isinstance(stream, _QueuedStream) else stream
        if _is_in_background and (outlet := _outlet_of(stream)):
            outlet.put(stream, data, may_be_left_out)
        else:
            _write_object(stream, data)
    except (OSError, ValueError):
        pass


def queued(stream: TextIO) -> Any:
    """A stand-in for the user's code to print to. A stream that is no plain file may be such a one already."""
    return _QueuedStream(stream) if type(stream) is io.TextIOWrapper else stream


def leave_room(folder: Path, checkpoint_bytes: int) -> None:
    with contextlib.suppress(OSError):
        _checkpoint_bytes[folder.stat().st_dev] = checkpoint_bytes


def is_behind() -> bool:
    """Whether a reader that still reads has much to catch up on."""
    return any(outlet.backlog > _BEHIND_BYTES and not outlet.is_stalled for outlet in list(_outlets.values()))


def is_waiting(stream: TextIO) -> bool:
    """Whether more than a screen of text has yet to reach it."""
    with contextlib.suppress(OSError, ValueError):
        return bool((outlet := _outlet_of(stream)) and outlet.backlog > _PAGE_BYTES)
    return False


def flush(has_signal: Callable[[], object] = lambda: False) -> None:
    """Waits until all that has been put is written, or for a moment after a signal."""
    outlets, has_told, deadline = list(_outlets.values()), False, None
    for outlet in outlets:
        outlet.mention_gap()
    ends = {outlet: outlet.queued for outlet in outlets if not outlet.is_abandoned}
    try:
        while late := [outlet for outlet, end in ends.items() if outlet.written < end]:
            if has_signal() and time.monotonic() >= (deadline := deadline or time.monotonic() + _AFTER_SIGNAL_S):
                break
            if not has_told and any(outlet.is_stalled for outlet in late) and not is_waiting(sys.stderr):
                has_told = True
                put(sys.stderr, "trainwire: waiting for the rest of the output to be read; Ctrl-C leaves it out\n")
            time.sleep(0.002)
    finally:
        for outlet, end in ends.items():
            if outlet.written < end:
                outlet.is_abandoned = True


def _outlet_of(stream: TextIO) -> _Outlet | None:
    """None for a stream in memory, which cannot block."""
    if (known := _known.get(id(stream))) is None:
        known = _known[id(stream)] = stream, _find_outlet(stream)
    return known[1]


def _find_outlet(stream: TextIO) -> _Outlet | None:
    try:
        status = os.fstat(stream.fileno())
        key: object = (status.st_dev, status.st_ino)
    except io.UnsupportedOperation:
        return None
    except (AttributeError, TypeError):  # a bare stand-in, such as a logging tee
        key = None
    return _outlets.get(key) or _outlets.setdefault(key, _Outlet())


def _is_in_the_way(stream: TextIO, more: int) -> bool:
    """Only while the next checkpoint just fits. Beside a large one, a small file makes no difference."""
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
        file = os.fstat(stream.fileno())
        if stat.S_ISREG(file.st_mode) and (needed := _checkpoint_bytes.get(file.st_dev)):
            disk = os.fstatvfs(stream.fileno())
            is_large = 100 * (file.st_size + more) > needed
            return is_large and needed <= disk.f_bavail * disk.f_frsize < 1.1 * needed + _BATCH_BYTES + more
    return False


def _room_in(fd: int) -> int:
    """So much that a write returns as soon as the reader has taken a little, which tells slow from stalled."""
    mode = os.fstat(fd).st_mode
    if stat.S_ISFIFO(mode) and sys.platform == "linux":
        unread = int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)
        return max(_PAGE_BYTES, fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ) - unread)
    return _BATCH_BYTES if stat.S_ISREG(mode) else _PAGE_BYTES


def _write_file(fd: int, data: bytes) -> int:
    while True:
        try:
            return os.write(fd, data)
        except BlockingIOError:  # another process that shares it, such as ssh, has made it non-blocking
            poller = select.poll()
            poller.register(fd, select.POLLOUT)
            poller.poll()


def _write_object(stream: TextIO, data: bytes) -> int:
    try:
        stream.write(data.decode(_encoding_of(stream)))
    except UnicodeDecodeError:
        stream.flush()
        stream.buffer.write(data)
    stream.flush()
    return len(data)


def _encoding_of(stream: TextIO) -> str:
    return getattr(stream, "encoding", None) or "utf-8"


def _forget() -> None:
    global _is_in_background
    _is_in_background = False
    _outlets.clear()
    _known.clear()


atexit.register(flush)
os.register_at_fork(after_in_child=_forget)
