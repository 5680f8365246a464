"""What the driver hears from workers, and the pipe that carries a worker's own messages to its agent."""

from __future__ import annotations

import os
import struct
import threading
from typing import Any, Literal

import msgspec

from trainwire._storage.files import Piece

Stream = Literal["stdout", "stderr"]
_LENGTH = struct.Struct("!Q")


class _Event(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Loaded(_Event, frozen=True):
    """The user's code is imported, and the worker is about to connect to its peers."""

    pid: int


class Connected(_Event, frozen=True):
    pass


class Reported(_Event, frozen=True):
    index: int
    time: float
    metrics: dict[str, Any]
    has_checkpoint: bool
    checkpoint_name: str | None


class CheckpointPiece(_Event, frozen=True):
    index: int
    piece: Piece


class Returned(_Event, frozen=True):
    value: bytes | None


class Raised(_Event, frozen=True):
    summary: str
    traceback: str
    exception: bytes | None
    blames_peer: bool


class Output(_Event, frozen=True):
    stream: Stream
    text: str
    transient: bool  # a state of a progress bar, which the next one replaces


class Exited(_Event, frozen=True):
    code: int  # negative: the signal that killed it
    out_of_memory: bool


Message = Loaded | Connected | Reported | CheckpointPiece | Returned | Raised
Event = Message | Output | Exited


class Sender:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._encoder = msgspec.msgpack.Encoder()
        self._lock = threading.Lock()

    def send(self, message: Message) -> None:
        body = self._encoder.encode(message)
        rest = memoryview(_LENGTH.pack(len(body)) + body)
        with self._lock:
            while rest:
                rest = rest[os.write(self._fd, rest) :]


class Receiver:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)

    def feed(self, data: bytes) -> list[Event]:
        self._buffer += data
        messages: list[Event] = []
        start = 0
        while (body := start + _LENGTH.size) <= len(self._buffer):
            end = body + _LENGTH.unpack_from(self._buffer, start)[0]
            if end > len(self._buffer):
                break
            messages.append(self._decoder.decode(self._buffer[body:end]))
            start = end
        del self._buffer[:start]
        return messages
