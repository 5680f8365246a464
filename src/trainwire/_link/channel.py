"""Carries numbered messages over a byte stream that may break and be replaced, with none lost or repeated."""

from __future__ import annotations

import itertools
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

VERSION = 1
HEARTBEAT_S = 0.5
_WINDOW_BYTES = 1 << 18
_BUSY_POLL_S = 0.01
_LENGTH = struct.Struct("!Q")


class AgentLostError(Exception):
    """The agent is gone for certain. The text ends a sentence that begins with the host's name."""


class Stream(Protocol):
    """Bytes to and from the other end. A higher `connection` replaces the one before, and its bytes in flight.

    Both calls raise ConnectionError where a new connection may help, and AgentLostError where none can.
    """

    def read(self, connection: int) -> bytes: ...

    def write(self, connection: int, data: bytes) -> None: ...


class _Packet(msgspec.Struct, array_like=True):
    version: int
    acknowledged: int  # how many messages the sender has taken in
    first: int  # the number of the first message here
    messages: list[msgspec.Raw]


class Channel:
    """One end of the protocol. It is itself the `Stream` that the other end is connected to."""

    def __init__(
        self,
        deliver: Callable[[msgspec.Raw], None],
        is_busy: Callable[[], bool] = lambda: False,
        limit_bytes: int | None = None,
    ) -> None:
        """While `is_busy`, nothing is acknowledged, which soon makes the other end wait.

        An end that is not trusted to wait is lost once it is `limit_bytes` ahead.
        """
        self._limit_bytes = limit_bytes
        self._deliver = deliver
        self._is_busy = is_busy
        self._changed = threading.Condition()
        self.is_closed = False
        self._connection = 0
        self._receiver = Receiver(_Packet)
        self._kept: deque[msgspec.Raw] = deque()  # until they are acknowledged
        self._kept_bytes = self._first_kept = self._next_to_send = 0
        self._received = self._acknowledged = self._bytes_to_acknowledge = 0
        self._held_bytes = 0  # whole packets count, since a message keeps all of its packet in memory

    @property
    def kept_bytes(self) -> int:
        return self._kept_bytes

    def send(self, message: msgspec.Struct) -> None:
        data = msgspec.Raw(msgspec.msgpack.encode(message))
        with self._changed:
            self._kept.append(data)
            self._kept_bytes += len(data)
            self._changed.notify_all()

    def wait_for_room(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._kept_bytes < _WINDOW_BYTES, seconds)

    def read(self, connection: int, seconds: float = HEARTBEAT_S) -> bytes:
        """With nothing to send for so long, it returns an empty packet as a heartbeat."""
        with self._changed:
            self._use(connection)
            deadline = time.monotonic() + seconds
            while not self._has_unsent() and (left := deadline - time.monotonic()) > 0:
                is_owed = self._bytes_to_acknowledge >= _WINDOW_BYTES // 2
                if is_owed and not self._is_busy():
                    break
                self._changed.wait(min(left, _BUSY_POLL_S) if is_owed else left)
                self._use(connection)
            if not self._is_busy():
                self._acknowledged, self._bytes_to_acknowledge = self._received, 0
                self._held_bytes = self._receiver.unfinished_bytes
            first, self._next_to_send = self._next_to_send, self._first_kept + len(self._kept)
            messages = list(itertools.islice(self._kept, first - self._first_kept, None))
            return frame(_Packet(VERSION, self._acknowledged, first, messages))

    def write(self, connection: int, data: bytes) -> None:
        with self._changed:
            self._use(connection)
            self._held_bytes += len(data)
            if self._limit_bytes is not None and self._held_bytes > self._limit_bytes:
                raise AgentLostError(
                    f"was lost: it has sent over {self._limit_bytes >> 20} MiB at once, which needs TRAINWIRE_SECRET "
                    "on every host."
                )
            for packet in self._receiver.feed(data):
                if packet.version != VERSION:
                    raise AgentLostError("has another release of trainwire than the driver. Install the same on all.")
                while self._first_kept < packet.acknowledged:
                    self._kept_bytes -= len(self._kept.popleft())
                    self._first_kept += 1
                self._next_to_send = max(self._next_to_send, self._first_kept)
                for message in packet.messages[self._received - packet.first :]:
                    self._received += 1
                    self._bytes_to_acknowledge += len(message)
                    self._deliver(message)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def _has_unsent(self) -> bool:
        return self._next_to_send < self._first_kept + len(self._kept)

    def _use(self, connection: int) -> None:
        if self.is_closed:
            raise AgentLostError("has been let go.")
        if connection < self._connection:
            raise ConnectionError("a newer connection has taken over")
        if connection > self._connection:
            self._connection, self._receiver, self._next_to_send = connection, Receiver(_Packet), self._first_kept


def frame(message: msgspec.Struct) -> bytes:
    """Behind its length, for a `Receiver`."""
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Receiver:
    def __init__(self, kinds: Any) -> None:
        self._buffer = bytearray()
        self._decoder = msgspec.msgpack.Decoder(kinds)

    @property
    def unfinished_bytes(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> list[Any]:
        self._buffer += data
        messages = []
        start = 0
        while (body := start + _LENGTH.size) <= len(self._buffer):
            end = body + _LENGTH.unpack_from(self._buffer, start)[0]
            if end > len(self._buffer):
                break
            messages.append(self._decoder.decode(self._buffer[body:end]))
            start = end
        del self._buffer[:start]
        return messages
