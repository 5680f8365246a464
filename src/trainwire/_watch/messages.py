"""What each host's watcher and the first host's tell each other. It is plain data, since the secret may be empty."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec

from trainwire._agent.protocol import events
from trainwire._agent.worker.heartbeat import StackDump
from trainwire._hosts.launchers.job import MAX_MEMBERS
from trainwire._net.messages import Message, Reply, Request

MAX_BYTES = 16 << 20
_LENGTH_BYTES = 4

Rank = Annotated[int, msgspec.Meta(ge=0, le=MAX_MEMBERS)]


class Joined(Message, frozen=True):
    pid: int
    rank: Rank
    size: Rank
    has_group: bool  # if not, it may only start the real workers


class Heard(Message, frozen=True):
    pid: int
    event: events.Heartbeat | events.Recorded | events.Returned | events.Raised | events.Exited | events.Usage


class Unwatched(Message, frozen=True):
    """The worker lives, and no longer tells of itself."""

    pid: int


class Examine(Message, frozen=True):
    pids: tuple[int, ...]


class Examined(Message, frozen=True):
    findings: dict[int, StackDump]  # by process id


class KillWorkers(Message, frozen=True):
    pass


class CommandEnded(Message, frozen=True):
    code: int | None  # None where Linux does not say


Frame = Joined | Heard | Unwatched | Examine | Examined | KillWorkers | CommandEnded | Request | Reply
_decoder: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)


class WatchConnection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, sock: socket.socket) -> WatchConnection:
        return cls(*await asyncio.open_connection(sock=sock))

    def send(self, frame: Frame) -> None:
        """It never waits. What a peer has long stopped reading is dropped."""
        if not self._writer.is_closing() and self._writer.transport.get_write_buffer_size() < MAX_BYTES:
            body = msgspec.msgpack.encode(frame)
            self._writer.write(len(body).to_bytes(_LENGTH_BYTES, "big") + body)

    async def frames(self) -> AsyncIterator[Frame]:
        """Until the connection ends, or carries something else."""
        try:
            while (size := int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES), "big")) <= MAX_BYTES:
                yield _decoder.decode(await self._reader.readexactly(size))
        except (OSError, EOFError, ValueError, RecursionError):
            return

    async def close(self) -> None:
        """Once all has been sent."""
        self._writer.close()
        await self._writer.wait_closed()
