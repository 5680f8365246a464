"""Carries records between hosts, on the job's own addresses. It listens only while the ranks start."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from trainwire._agent.worker.specs import WorkerSpec
from trainwire._agent.worker.threads import start_thread
from trainwire._link.connection import Connection
from trainwire._link.listener import Listener
from trainwire._net.probe import sockets
from trainwire.torch._progress.records import HeldRecords, Label, ReadInto, Records, file_reader, read_pieces

_CONNECT_S = 20.0
_SILENCE_S = 600.0
_DONE = b"."


class Address(msgspec.Struct, frozen=True, array_like=True):
    ip: str
    port: int
    token: bytes  # anyone who reaches the process group's store can read it, so the run's key counts too


class Server:
    """A caller either asks for a record, or from then on sends copies of its own."""

    def __init__(self, spec: WorkerSpec, held: HeldRecords, records: Records) -> None:
        self.pass_on: Callable[[], Iterable[Any]] = tuple  # the pieces of a record that this rank is itself fetching
        self._held = held
        self._records = records
        ip, token = spec.pin.ips[0], secrets.token_bytes(16)
        self._listener = Listener(
            sockets.listen_within(ip, spec.pin.ports),
            records.key + token,
            self._serve,
            start_thread=start_thread,
            admission_s=_CONNECT_S,
        )
        self.address = Address(ip, self._listener.port, token)

    def stop_listening(self) -> None:
        self._listener.close()

    def _serve(self, connection: Connection) -> None:
        wanted = connection.receive(Label | None)
        connection.admit()
        with contextlib.suppress(EOFError, ValueError):  # the caller has the error to report
            if wanted is None:
                connection.write(_DONE)
                self._keep_copies(connection)
            elif wanted in self._held.inherited:
                _send_file(connection, self._held.inherited[wanted])
            else:
                for piece in self.pass_on():
                    connection.write(piece)

    def _keep_copies(self, connection: Connection) -> None:
        while True:
            front = self._records.read_front(connection.read_into)
            body = read_pieces(connection.read_into, front.tensor_bytes) if front.tensor_bytes else ()
            self._held.write(front.label, front.raw, body)
            if front.label.kind == "snapshot":
                connection.write(_DONE)


class Mirror:
    """Sends copies of this rank's records to a rank on another host."""

    def __init__(self, address: Address, key: bytes) -> None:
        self._connection = _call(address, key, None)
        self._connection.read(len(_DONE))
        self._connection.admit()  # a host that stays silent ends the attempt

    def send(self, front: bytes) -> None:
        with contextlib.suppress(OSError):  # that rank has died, which the script is about to learn
            self._connection.write(front)

    def send_snapshot(self, fd: int, size: int) -> None:
        """Returns once the other host has it all."""
        _send_file(self._connection, fd, size)
        self._connection.read(len(_DONE))

    def close(self) -> None:
        self._connection.close()


@contextlib.contextmanager
def fetching(address: Address, label: Label, key: bytes) -> Iterator[ReadInto]:
    try:
        with contextlib.closing(_call(address, key, label)) as connection:
            connection.admit(_SILENCE_S)
            yield connection.read_into
    except (OSError, EOFError) as error:
        # In Gloo's words, by which the run knows that a peer's death would explain it.
        raise RuntimeError(f"Read error: Progress cannot fetch its state from {address.ip}: {error}") from error


def _call(address: Address, key: bytes, wanted: Label | None) -> Connection:
    connection = Connection.dial(address.ip, address.port, key + address.token, _CONNECT_S, _CONNECT_S)
    connection.send(wanted)
    return connection


def _send_file(connection: Connection, fd: int, size: int = 0) -> None:
    for piece in read_pieces(file_reader(fd), size or os.fstat(fd).st_size):
        connection.write(piece)
