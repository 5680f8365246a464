"""Carries folders between the driver and hosts that do not share its storage, in bounded memory."""

from __future__ import annotations

import contextlib
import itertools
import math
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from pathlib import Path

from trainwire._control.background import in_background
from trainwire._control.crew import START_DEADLINE_S, Crew
from trainwire._engines.base import Notify, T
from trainwire._errors import ControllerError, TrainingFailedError
from trainwire._net.report import PortRange
from trainwire._storage.files import (
    FolderWriter,
    Manifest,
    Piece,
    folder_totals,
    manifest_totals,
    read_files,
    read_pieces,
)
from trainwire._worker import transfer
from trainwire._worker.agent import PIECES_PER_CALL, HostAgent
from trainwire._worker.working_directory import list_working_directory

_DIRECT_FROM_BYTES = 4 << 20
_AT_ONCE = 4
_CALL_S = 300


class Courier:
    """Large folders go over the chosen network. The rest, and all that this fails for, go through the engine.

    `pull` and `push` block, and raise OSError; call them in the background.
    """

    def __init__(self, crew: Crew) -> None:
        self.addresses: dict[int, tuple[str, PortRange | None]] = {}  # by host, for as long as they work from here
        self._crew = crew
        self._turns = threading.Semaphore(_AT_ONCE)
        self._cancelled = threading.Event()

    def pull(self, host: int, folder: str, stock: tuple[int, int], target: Path) -> Manifest:
        """Raises ControllerError if it is the driver's own disk that fails."""
        with self._turns:
            manifest = None
            if stock[1] >= _DIRECT_FROM_BYTES and host in self.addresses:
                with self._falling_back(host), transfer.enter(self._door(host, folder, sends=True)) as sock:
                    manifest = self._write(transfer.receive_pieces(sock), target)
            if manifest is None:
                shutil.rmtree(target, ignore_errors=True)
                manifest = self._write(self._read_through_engine(host, folder), target)
        if manifest_totals(manifest) != stock:
            raise OSError("its files changed while they were being stored")
        return manifest

    def push(self, host: int, source: Path, target: str) -> str:
        with self._turns:
            if host in self.addresses and folder_totals(source)[1] >= _DIRECT_FROM_BYTES:
                with self._falling_back(host), transfer.enter(self._door(host, target, sends=False)) as sock:
                    transfer.send_pieces(sock, self._until_cancelled(read_pieces(source)))
                    transfer.await_receipt(sock)
                    return target
                target += ".again"  # the first try may still be writing
            return self._write_through_engine(host, read_pieces(source), target)

    def push_to_all(self, source: Path, targets: Mapping[int, str]) -> dict[int, str]:
        return self._on_each(targets, lambda host: self.push(host, source, targets[host]))

    def ship_working_directory(self, notify: Notify) -> None:
        crew, listing = self._crew, list_working_directory()
        calls = {host: crew.submit(host, HostAgent.has_working_directory, listing) for host in range(len(crew.hosts))}
        lacking = [host for host, has in crew.gather(calls, "start", START_DEADLINE_S).items() if not has]
        if lacking and (excess := listing.excess()):
            raise TrainingFailedError(
                f"{listing.root} is missing on {crew.names.of(lacking)}, and holds {excess}, which is too much to "
                "send. Run from a smaller folder, or put it on shared storage."
            )

        def ship(host: int) -> str:
            with self._turns:
                target = self._await(crew.submit(host, HostAgent.make_working_directory))
                return self._write_through_engine(host, read_files(listing.root, listing.entries), target)

        for host, copy in list(self._on_each(lacking, ship).items())[:3]:
            notify(f"{crew.names[host]} works in a copy of {listing.root}, which stays at {copy}")

    def cancel(self) -> None:
        self._cancelled.set()

    def _on_each(self, hosts: Iterable[int], send: Callable[[int], str]) -> dict[int, str]:
        """Each step of a transfer has a deadline, so the whole needs none."""
        return self._crew.gather({host: in_background(send, host) for host in hosts}, "receive files", math.inf)

    def _door(self, host: int, folder: str, sends: bool) -> transfer.Door:
        ip, ports = self.addresses.get(host, ("", None))
        return self._await(self._crew.submit(host, HostAgent.open_door, ip, ports, folder, sends))

    @contextlib.contextmanager
    def _falling_back(self, host: int) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.addresses.pop(host, None)

    def _write(self, pieces: Iterable[Piece], target: Path) -> Manifest:
        writer = FolderWriter(target, durable=True)
        for piece in self._until_cancelled(pieces):
            try:
                writer.write(piece)
            except OSError as error:
                raise ControllerError(str(error.strerror or error), error) from None
        return writer.manifest

    def _read_through_engine(self, host: int, folder: str) -> Iterator[Piece]:
        reader, is_last = secrets.token_hex(8), False
        while not is_last:
            pieces, is_last = self._await(self._crew.submit(host, HostAgent.read_pieces, reader, folder))
            yield from pieces

    def _write_through_engine(self, host: int, pieces: Iterator[Piece], target: str) -> str:
        while batch := list(itertools.islice(pieces, PIECES_PER_CALL)):
            self._await(self._crew.submit(host, HostAgent.write_pieces, target, batch))
        return target

    def _until_cancelled(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            if self._cancelled.is_set():
                raise InterruptedError("the attempt has ended")
            yield piece

    def _await(self, call: futures.Future[T]) -> T:
        for _ in range(_CALL_S):
            if self._cancelled.is_set():
                break
            if futures.wait([call], 1).done:
                if error := call.exception():
                    raise OSError(f"the host {self._crew.engine.explain(error)}")
                return call.result()
        raise TimeoutError("the host did not answer")
