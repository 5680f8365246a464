"""Carries orders through a pipe that has one writer, each behind its length."""

from __future__ import annotations

import struct
from typing import Any

import msgspec

_LENGTH = struct.Struct("!Q")


def frame(message: msgspec.Struct) -> bytes:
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
