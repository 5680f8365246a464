"""A connection between the leader and a member: typed frames of bounded size, after proof of the secret."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import os
import socket
import struct

import msgspec

from trainwire._hosts.launchers.job import JobSpec
from trainwire._net.messages import Message, Reply, Request
from trainwire._net.probe import sockets
from trainwire._net.probe.protocol import sign
from trainwire._net.report import Finding

VERSION = 2
HANDSHAKE_S = 10.0

_MAGIC = b"trainwire"
_HELLO = struct.Struct("!9sB?16s")
_LENGTH = struct.Struct("!I")
_PROOF_BYTES = 16
_SEGMENT_BYTES = 1200
_SMALL_FRAME = 1 << 18
_LARGE_FRAME = 256 << 20


class Join(Message, frozen=True):
    size: int
    rank: int
    job: str
    name: str
    machine: str  # equal for the processes of one host
    process: str
    sees_leader_as: str
    note: bytes
    devices: str = ""  # equal for those of a host's processes that share their GPUs


class Waiting(Message, frozen=True):
    text: str


class Welcome(Message, frozen=True):
    seed: bytes


class HostError(Message, frozen=True):
    text: str


class Aborted(Message, frozen=True):
    finding: Finding


class Conclusion(Message, frozen=True):
    payload: bytes


Frame = Join | Waiting | Welcome | HostError | Aborted | Conclusion | Request | Reply
_decoder: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)


class MismatchError(ConnectionError):
    """The other side is trainwire, but has another secret or version."""


def use_small_packets(sock: socket.socket) -> socket.socket:
    """A rendezvous must get through a network that loses large packets, in order to say so."""
    with contextlib.suppress(OSError):  # macOS allows it only once connected
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SEGMENT_BYTES)
    return sock


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.peer_ip = sockets.plain_ip(sock.getpeername()[0])
        self.peer_is_leader = False

    async def authenticate(self, terms: JobSpec, as_caller: bool) -> None:
        """The caller speaks and proves itself first, so a stranger learns nothing about the secret."""
        secret, mine = terms.secret, os.urandom(16)
        hello = _HELLO.pack(_MAGIC, VERSION, terms.rank == 0, mine)
        if as_caller:
            await sockets.send(self.sock, hello)
        magic, version, self.peer_is_leader, theirs = _HELLO.unpack(await sockets.receive(self.sock, _HELLO.size))
        if magic != _MAGIC:
            raise ConnectionError("something other than trainwire answered")
        if not as_caller:
            await sockets.send(self.sock, hello)
        if version != VERSION:
            raise MismatchError("runs another version of trainwire")

        my_role, their_role = (b"caller", b"listener") if as_caller else (b"listener", b"caller")
        proof = sign(secret, my_role, theirs + mine)
        if as_caller:
            await sockets.send(self.sock, proof)
        valid = hmac.compare_digest(
            await sockets.receive(self.sock, _PROOF_BYTES), sign(secret, their_role, mine + theirs)
        )
        if not as_caller:
            await sockets.send(self.sock, proof if valid else bytes(_PROOF_BYTES))
        if not valid:
            raise MismatchError("has another TRAINWIRE_SECRET")

    async def send(self, frame: Frame) -> None:
        body = msgspec.msgpack.encode(frame)
        data = _LENGTH.pack(len(body)) + body
        for start in range(0, len(data), _SEGMENT_BYTES // 2):  # short writes, which offload does not merge
            await sockets.send(self.sock, data[start : start + _SEGMENT_BYTES // 2])

    async def receive(self, seconds: float, large: bool = False) -> Frame:
        try:
            return await asyncio.wait_for(self._receive(_LARGE_FRAME if large else _SMALL_FRAME), seconds)
        except asyncio.TimeoutError:
            raise ConnectionError(f"it was silent for {seconds:.0f} s") from None

    def has_closed(self) -> bool:
        try:
            return not self.sock.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    async def _receive(self, limit: int) -> Frame:
        (size,) = _LENGTH.unpack(await sockets.receive(self.sock, _LENGTH.size))
        if size > limit:
            raise ConnectionError(f"it announced a message of {size} bytes")
        try:
            return _decoder.decode(await sockets.receive(self.sock, size))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ConnectionError(f"it sent a malformed message: {error}") from None


def probe_secret(shared: bytes, seed: bytes) -> bytes:
    """With a shared secret, the seed alone is of no use to someone who reads the wire."""
    return hmac.digest(shared, b"probe" + seed, "sha256")
