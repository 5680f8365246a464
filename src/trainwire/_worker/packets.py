"""Carries a worker's messages to its agent, with no lock that a signal handler could find taken.

A pipe takes up to PIPE_BUF bytes whole or not at all. So a message travels in packets of that size, each of which
names its message, and those of a handler, another thread or a forked child may come in between.
"""

from __future__ import annotations

import itertools
import os
import select
import struct

import msgspec

from trainwire._protocol.events import Message, Reported

_HEADER = struct.Struct("!IQH?")  # the sender's process id, its number for the message, the size, whether more follow
_ROOM = select.PIPE_BUF - _HEADER.size


class PacketWriter:
    def __init__(self, fd: int) -> None:
        self.bytes_written = 0
        self._fd = fd
        self._numbers = itertools.count()

    def write(self, message: Message) -> None:
        body, number = msgspec.msgpack.encode(message), next(self._numbers)
        for start in range(0, len(body), _ROOM):
            part = body[start : start + _ROOM]
            written = os.write(self._fd, _HEADER.pack(os.getpid(), number, len(part), start + _ROOM < len(body)) + part)
            self.bytes_written += written


class PacketReader:
    """Drops the repeats of a report, which a worker sends again when it cannot tell whether it got through."""

    def __init__(self) -> None:
        self._buffer = b""
        self._unfinished: dict[tuple[int, int], list[bytes]] = {}
        self._last_report: dict[int, int] = {}  # by process
        self._decoder = msgspec.msgpack.Decoder(Message)

    def feed(self, data: bytes) -> list[Message]:
        buffer, start = self._buffer + data, 0
        messages = []
        while start + _HEADER.size <= len(buffer):
            pid, number, size, has_more = _HEADER.unpack_from(buffer, start)
            end = start + _HEADER.size + size
            if end > len(buffer):
                break
            body, start = buffer[end - size : end], end
            if has_more:
                self._unfinished.setdefault((pid, number), []).append(body)
                continue
            if self._unfinished:
                body = b"".join([*self._unfinished.pop((pid, number), ()), body])
            message = self._decoder.decode(body)
            if type(message) is Reported:
                if message.index <= self._last_report.get(pid, -1):
                    continue
                self._last_report[pid] = message.index
            messages.append(message)
        self._buffer = buffer[start:]
        return messages
