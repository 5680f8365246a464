"""Both sides of a probe connection. Every message has a fixed or a bounded size.

caller -> hello: a nonce, signed       A caller without the secret gets no byte back.
caller <- identity: who answers, both ends' addresses as seen, a new nonce; signed
caller -> order: one full-size packet, signed with that nonce
caller <- one full-size packet; or a timed stream, in either direction
"""

from __future__ import annotations

import asyncio
import enum
import hmac
import os
import socket
import statistics
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass

from trainwire._net.probe import sockets

MIN_STREAM_S = 0.04
MAX_STREAM_S = 1.0
_MAGIC = b"twp1"
_HELLO = struct.Struct("!4s16s16s")
_IDENTITY = struct.Struct("!I46s46s16s")
_ORDER = struct.Struct("!BHH16s")
_SIZE = struct.Struct("!H")
_RATE = struct.Struct("!d")
_SIGNATURE_BYTES = 16
_CHUNK_BYTES = 1 << 19
_SINK = bytearray(_CHUNK_BYTES)  # never read, so all connections share it; one each would grow with the cluster
_WINDOWS = 12
_STALLED_STREAM_S = 0.25


class Order(enum.IntEnum):
    ECHO = 1
    DOWNLOAD = 2
    UPLOAD = 3


class StrangerError(ConnectionError):
    """The other side does not hold this run's secret."""


@dataclass(frozen=True)
class Identity:
    index: int
    sees_caller_as: str
    reached_at: str  # the own address to which NAT delivered the call
    nonce: bytes


def sign(secret: bytes, purpose: bytes, data: bytes) -> bytes:
    return hmac.digest(secret, purpose + b"\0" + data, "sha256")[:_SIGNATURE_BYTES]


def _verify(secret: bytes, purpose: bytes, data: bytes, signature: bytes) -> None:
    if not hmac.compare_digest(sign(secret, purpose, data), signature):
        raise StrangerError


async def greet(sock: socket.socket, secret: bytes) -> Identity:
    nonce = os.urandom(16)
    await sockets.send(sock, _HELLO.pack(_MAGIC, nonce, sign(secret, b"hello", nonce)))
    answer = await sockets.receive(sock, _IDENTITY.size + _SIGNATURE_BYTES)
    body, signature = answer[: _IDENTITY.size], answer[_IDENTITY.size :]
    _verify(secret, b"identity", nonce + body, signature)
    index, *ends, challenge = _IDENTITY.unpack(body)
    seen_as, reached_at = (end.rstrip(b"\0").decode() for end in ends)
    return Identity(index, seen_as, reached_at, challenge)


async def echo_full_packet(sock: socket.socket, secret: bytes, peer: Identity) -> None:
    await _send_order(sock, secret, peer, Order.ECHO, 0)
    (size,) = _SIZE.unpack(await sockets.receive(sock, _SIZE.size))
    await sockets.receive(sock, size)


async def stream(sock: socket.socket, secret: bytes, peer: Identity, order: Order, seconds: float) -> float:
    """Mbit/s, as timed by the side that receives."""
    await _send_order(sock, secret, peer, order, round(seconds * 1000))
    if order is Order.DOWNLOAD:
        return await _drain(sock, seconds)
    flood = asyncio.ensure_future(_flood(sock))
    try:
        return float(_RATE.unpack(await sockets.receive(sock, _RATE.size))[0])
    finally:
        flood.cancel()
        await asyncio.gather(flood, return_exceptions=True)


async def answer(sock: socket.socket, secret: bytes, index: int, trust: Callable[[], None]) -> None:
    _, nonce, signature = _HELLO.unpack(await sockets.receive(sock, _HELLO.size))
    _verify(secret, b"hello", nonce, signature)
    trust()
    challenge = os.urandom(16)
    ends = (sockets.plain_ip(end[0]).encode() for end in (sock.getpeername(), sock.getsockname()))
    body = _IDENTITY.pack(index, *ends, challenge)
    await sockets.send(sock, body + sign(secret, b"identity", nonce + body))

    order, milliseconds, padding, signature = _ORDER.unpack(await sockets.receive(sock, _ORDER.size))
    _verify(secret, b"order", challenge, signature)
    await sockets.receive(sock, padding)
    if order == Order.DOWNLOAD:
        await _flood(sock)
    elif order == Order.UPLOAD:
        await sockets.send(sock, _RATE.pack(await _drain(sock, min(milliseconds / 1000, MAX_STREAM_S))))
    else:
        padding = _padding(sock, _SIZE.size)
        await sockets.send(sock, _SIZE.pack(padding) + bytes(padding))
    # The caller closes first: a reset from here could overtake the answer.
    await _drain(sock, 2 * MAX_STREAM_S)


async def _send_order(sock: socket.socket, secret: bytes, peer: Identity, order: Order, milliseconds: int) -> None:
    padding = _padding(sock, _ORDER.size)
    header = _ORDER.pack(order, milliseconds, padding, sign(secret, b"order", peer.nonce))
    await sockets.send(sock, header + bytes(padding))


def _padding(sock: socket.socket, header: int) -> int:
    # Exactly one segment. Segmentation offload can carry a longer write past an MTU that is too small.
    return max(0, min(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG), 0xFFFF) - header)


async def _flood(sock: socket.socket) -> None:
    chunk = os.urandom(_CHUNK_BYTES // 16) * 16  # zeros would flatter a tunnel that compresses
    while True:
        await sockets.send(sock, chunk)
        await asyncio.sleep(0)


async def _drain(sock: socket.socket, seconds: float) -> float:
    loop = asyncio.get_running_loop()
    if not (read := await loop.sock_recv_into(sock, _SINK)):
        return 0.0
    # Bytes count when they reach the kernel: a reader that was kept waiting reads its backlog faster than any link.
    meter = SpeedMeter(max(seconds, MIN_STREAM_S), time.monotonic(), read + sockets.unread_bytes(sock))
    while not meter.is_done and (size := await loop.sock_recv_into(sock, _SINK)):
        read += size
        meter.add(time.monotonic(), read + sockets.unread_bytes(sock))
    return meter.mbit


# A link's speed, from how many bytes of a stream had arrived at which times. The mean over a short stream is wrong both
# ways. It is too low if either end waited for a CPU, and too high if a shaper let a burst through. Both touch only a
# few moments, so the speed is the median over short windows.


class SpeedMeter:
    def __init__(self, seconds: float, now: float, arrived: int) -> None:
        """`seconds`: how long to time a stream that nothing holds up. What has `arrived` so far does not count."""
        self._seconds = seconds
        self._first = self._window_start = self._last = (now, arrived)
        self._rates: list[float] = []

    @property
    def is_done(self) -> bool:
        """A stall lengthens only one window, so a stream on a busy host runs longer."""
        elapsed = self._last[0] - self._first[0]
        return len(self._rates) >= _WINDOWS or elapsed >= max(self._seconds, _STALLED_STREAM_S)

    @property
    def mbit(self) -> float:
        if len(self._rates) >= _WINDOWS:
            return statistics.median(self._rates)
        # It stood still for most of the time, as on a link that loses packets, so the stalls count.
        return _mbit(self._last[1] - self._first[1], max(self._last[0] - self._first[0], self._seconds))

    def add(self, now: float, arrived: int) -> None:
        self._last = (now, arrived)
        since, before = self._window_start
        if now - since >= self._seconds / _WINDOWS:
            self._rates.append(_mbit(arrived - before, now - since))
            self._window_start = self._last


def _mbit(size: int, seconds: float) -> float:
    return size * 8 / 1e6 / seconds
