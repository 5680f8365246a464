"""Carries records between hosts, on the job's own addresses. It listens only while the ranks start."""

from __future__ import annotations

import contextlib
import functools
import hmac
import os
import secrets
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from trainwire._net.probe import sockets
from trainwire._worker.specs import WorkerSpec
from trainwire._worker.threads import start_thread
from trainwire.torch._progress.records import HeldRecords, Label, ReadInto, Records, read_bytes, read_pieces

_CALL = struct.Struct("!16sH")  # the listener's token, and the size of the label that is wanted
_CONNECT_S = 20.0
_SILENCE_S = 600.0
_DONE = b"."


class Address(msgspec.Struct, frozen=True, array_like=True):
    ip: str
    port: int
    token: bytes


class Server:
    """A caller either asks for a record, or from then on sends copies of its own."""

    def __init__(self, spec: WorkerSpec, held: HeldRecords, records: Records) -> None:
        self.pass_on: Callable[[], Iterable[Any]] = tuple  # the pieces of a record that this rank is itself fetching
        self._held = held
        self._records = records
        self._listener = sockets.listen_within(spec.pin.ips[0], spec.pin.ports)
        self._listener.setblocking(True)
        self.address = Address(spec.pin.ips[0], self._listener.getsockname()[1], secrets.token_bytes(16))
        start_thread(self._accept)

    def stop_listening(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                start_thread(functools.partial(self._serve, self._listener.accept()[0]))

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, EOFError, ValueError):  # the caller has the error to report
            connection.settimeout(_CONNECT_S)
            read_into = _reader(connection)
            token, size = _CALL.unpack(read_bytes(read_into, _CALL.size))
            if not hmac.compare_digest(token, self.address.token):
                return
            wanted = msgspec.msgpack.decode(read_bytes(read_into, size), type=Label) if size else None
            connection.settimeout(None)
            if wanted is None:
                connection.sendall(_DONE)
                self._keep_copies(connection)
            elif wanted in self._held.inherited:
                _send_file(connection, self._held.inherited[wanted])
            else:
                for piece in self.pass_on():
                    connection.sendall(piece)

    def _keep_copies(self, connection: socket.socket) -> None:
        with connection.makefile("rb") as stream:  # buffered, so that a small record costs one call

            def read_into(view: memoryview) -> None:
                if stream.readinto(view) < len(view):
                    raise EOFError

            while True:
                front = self._records.read_front(read_into)
                body = read_pieces(read_into, front.tensor_bytes) if front.tensor_bytes else ()
                self._held.write(front.label, front.raw, body)
                if front.label.kind == "snapshot":
                    connection.sendall(_DONE)


class Mirror:
    """Sends copies of this rank's records to a rank on another host."""

    def __init__(self, address: Address, key: bytes = b"") -> None:
        self._connection = _call(address, None)
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        read_bytes(_reader(self._connection), len(_DONE))
        self._connection.settimeout(None)  # a host that stays silent ends the attempt

    def send(self, front: bytes) -> None:
        with contextlib.suppress(OSError):  # that rank has died, which the script is about to learn
            self._connection.sendall(front)

    def send_snapshot(self, fd: int, size: int) -> None:
        """Returns once the other host has it all."""
        _send_file(self._connection, fd, size)
        read_bytes(_reader(self._connection), len(_DONE))

    def close(self) -> None:
        self._connection.close()


@contextlib.contextmanager
def fetching(address: Address, label: Label, key: bytes = b"") -> Iterator[ReadInto]:
    try:
        with _call(address, label) as connection:
            connection.settimeout(_SILENCE_S)
            yield _reader(connection)
    except (OSError, EOFError) as error:
        # In Gloo's words, by which the run knows that a peer's death would explain it.
        raise RuntimeError(f"Read error: Progress cannot fetch its state from {address.ip}: {error}") from error


def _call(address: Address, wanted: Label | None) -> socket.socket:
    connection = socket.create_connection((address.ip, address.port), _CONNECT_S)
    label = msgspec.msgpack.encode(wanted) if wanted else b""
    connection.sendall(_CALL.pack(address.token, len(label)) + label)
    return connection


def _reader(connection: socket.socket) -> ReadInto:
    def read_into(view: memoryview) -> None:
        while view:
            if not (count := connection.recv_into(view)):
                raise EOFError("the connection was closed")
            view = view[count:]

    return read_into


def _send_file(connection: socket.socket, fd: int, size: int = 0) -> None:
    size, offset = size or os.fstat(fd).st_size, 0
    while offset < size:
        if not (count := os.sendfile(connection.fileno(), fd, offset, size - offset)):
            raise EOFError("the held state ends early")
        offset += count
