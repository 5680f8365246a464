"""Moves a folder between the driver and a host over a connection of its own, on the network that was chosen.

The host listens for one transfer only, under a new secret that the driver gets through the agent protocol.
"""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from trainwire._background import in_background
from trainwire._link.connection import Connection
from trainwire._link.listener import Listener
from trainwire._net.probe import sockets
from trainwire._net.report import PortRange
from trainwire._run.storage.files import CHUNK_BYTES, FolderWriter, Piece, read_pieces

# A piece without its data, and the size of that, which follows. None comes after the last.
_Header = tuple[Piece, Annotated[int, msgspec.Meta(ge=0, le=CHUNK_BYTES)]] | None
_DONE = b"!"
_DIAL_S = 1.5
_ACCEPT_S = 30.0
_DRIVER_SILENCE_S = 6.0  # past this, it goes on through the agent
_HOST_SILENCE_S = 300.0  # the driver may be waiting for its disk


@dataclass(frozen=True)
class Offer:
    ip: str
    port: int
    secret: bytes = field(repr=False)


def offer_transfer(ip: str, within: PortRange | None, folder: Path, sends: bool) -> Offer:
    """On the host. The driver sees any failure as a broken connection, and learns the cause on the other route."""
    secret, is_taken = secrets.token_bytes(32), threading.Event()

    def serve(connection: Connection) -> None:
        connection.admit(_HOST_SILENCE_S)
        is_taken.set()
        if sends:
            send_pieces(connection, read_pieces(folder))
            return
        writer = FolderWriter(folder)
        for piece in receive_pieces(connection):
            writer.write(piece)
        connection.write(_DONE)

    def stop_listening() -> None:
        is_taken.wait(_ACCEPT_S)
        listener.close()

    listener = Listener(sockets.listen_within(ip, within), secret, serve)
    in_background(stop_listening)
    return Offer(ip, listener.port, secret)


@contextlib.contextmanager
def connect(offer: Offer) -> Iterator[Connection]:
    """On the driver."""
    with contextlib.closing(Connection.dial(offer.ip, offer.port, offer.secret, _DIAL_S)) as connection:
        connection.admit(_DRIVER_SILENCE_S)
        yield connection


def send_pieces(connection: Connection, pieces: Iterable[Piece]) -> None:
    for piece in pieces:
        connection.send((msgspec.structs.replace(piece, data=piece.data and b""), len(piece.data or b"")))
        connection.write(piece.data or b"")
    connection.send(None)


def await_receipt(connection: Connection) -> None:
    connection.read(len(_DONE))


def receive_pieces(connection: Connection) -> Iterator[Piece]:
    """A piece's data is valid until the next is taken."""
    buffer = memoryview(bytearray(CHUNK_BYTES))
    while header := connection.receive(_Header):
        piece, size = header
        connection.read_into(buffer[:size])
        yield piece if piece.data is None else msgspec.structs.replace(piece, data=buffer[:size])
