"""Moves a folder between the driver and a host over a socket of its own, on the network that was chosen.

The host listens for one transfer only. Each side proves itself with a token that came through the agent protocol.
"""

from __future__ import annotations

import contextlib
import hmac
import secrets
import socket
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from trainwire._net.probe import sockets
from trainwire._net.report import PortRange
from trainwire._storage.files import CHUNK_BYTES, FolderWriter, Piece, read_pieces

_SIZES = struct.Struct("!II")  # of the header, and of the data
_MAX_HEADER = 1 << 16
_TOKEN_BYTES = 32
_DONE = b"!"
_DIAL_S = 1.5
_ACCEPT_S = 30.0
_DRIVER_SILENCE_S = 6.0  # past this, it goes on through the agent
_HOST_SILENCE_S = 300.0  # the driver may be waiting for its disk


@dataclass(frozen=True)
class Offer:
    ip: str
    port: int
    driver_token: bytes
    host_token: bytes


def offer_transfer(ip: str, within: PortRange | None, folder: Path, sends: bool) -> Offer:
    """On the host."""
    listener = sockets.listen_within(ip, within)
    offer = Offer(ip, listener.getsockname()[1], secrets.token_bytes(_TOKEN_BYTES), secrets.token_bytes(_TOKEN_BYTES))

    def serve() -> None:
        # The driver sees any failure as a broken connection, and learns the cause on the other route.
        with contextlib.suppress(OSError, ValueError), _admit(listener, offer) as sock:
            if sends:
                send_pieces(sock, read_pieces(folder))
                return
            writer = FolderWriter(folder)
            for piece in receive_pieces(sock):
                writer.write(piece)
            sock.sendall(_DONE)

    threading.Thread(target=serve, daemon=True).start()
    return offer


@contextlib.contextmanager
def connect(offer: Offer) -> Iterator[socket.socket]:
    """On the driver."""
    with socket.create_connection((offer.ip, offer.port), _DIAL_S) as sock:
        sock.settimeout(_DRIVER_SILENCE_S)
        sock.sendall(offer.driver_token)
        if not hmac.compare_digest(_read(sock, _TOKEN_BYTES), offer.host_token):
            raise ConnectionError("another host answered")
        yield sock


def send_pieces(sock: socket.socket, pieces: Iterable[Piece]) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for piece in pieces:
        header = msgspec.msgpack.encode(msgspec.structs.replace(piece, data=piece.data and b""))
        sock.sendall(_SIZES.pack(len(header), len(piece.data or b"")) + header)
        sock.sendall(piece.data or b"")
    sock.sendall(_SIZES.pack(0, 0))


def await_receipt(sock: socket.socket) -> None:
    _read(sock, len(_DONE))


def receive_pieces(sock: socket.socket) -> Iterator[Piece]:
    """A piece's data is valid until the next is taken."""
    buffer = memoryview(bytearray(CHUNK_BYTES))
    while (sizes := _SIZES.unpack(_read(sock, _SIZES.size))) != (0, 0):
        if sizes[0] > _MAX_HEADER or sizes[1] > CHUNK_BYTES:
            raise ConnectionError("the stream is garbled")
        piece = msgspec.msgpack.decode(_read(sock, sizes[0]), type=Piece)
        yield piece if piece.data is None else msgspec.structs.replace(piece, data=_fill(sock, buffer[: sizes[1]]))


def _admit(listener: socket.socket, offer: Offer) -> socket.socket:
    deadline = time.monotonic() + _ACCEPT_S
    with listener:
        while True:
            listener.settimeout(max(0.001, deadline - time.monotonic()))
            sock = listener.accept()[0]
            with contextlib.suppress(OSError):
                sock.settimeout(_DIAL_S)
                if hmac.compare_digest(_read(sock, _TOKEN_BYTES), offer.driver_token):
                    sock.sendall(offer.host_token)
                    sock.settimeout(_HOST_SILENCE_S)
                    return sock
            sock.close()


def _read(sock: socket.socket, size: int) -> bytes:
    return bytes(_fill(sock, memoryview(bytearray(size))))


def _fill(sock: socket.socket, view: memoryview) -> memoryview:
    filled = 0
    while filled < len(view):
        if not (received := sock.recv_into(view[filled:])):
            raise ConnectionError("the connection closed early")
        filled += received
    return view
