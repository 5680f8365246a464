"""Carries folders between the driver and hosts that do not share its storage, in bounded memory."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from trainwire._agent import transfer
from trainwire._agent.protocol import requests
from trainwire._background import in_background
from trainwire._errors import ControllerError
from trainwire._net.report import PortRange
from trainwire._run.storage import files
from trainwire._run.storage.files import FolderWriter, Manifest, Piece, read_pieces
from trainwire._supervisor.agents import Agents, CallError

_DIRECT_FROM_BYTES = 4 << 20
_AT_ONCE = 4


class FileTransfer:
    """Large folders go over the chosen network. The rest, and all that this fails for, go through the agents.

    Its calls block, and raise OSError or CallError. Each step has a deadline, so the whole needs none.
    """

    def __init__(self, agents: Agents) -> None:
        self.addresses: dict[int, tuple[str, PortRange | None]] = {}  # by host, for as long as they work from here
        self.inboxes: dict[int, str] = {}  # by host, a folder for the checkpoints that it is sent
        self.pieces_moved = 0
        self._agents = agents
        self._turns = threading.Semaphore(_AT_ONCE)

    def pull(self, host: int, folder: bytes, totals: tuple[int, int], target: Path) -> Manifest:
        """Raises ControllerError if it is the driver's own disk that fails."""
        with self._turns:
            manifest = None
            if totals[1] >= _DIRECT_FROM_BYTES and host in self.addresses:
                with self._falling_back(host), transfer.connect(self._offer(host, folder, sends=True)) as sock:
                    manifest = self._write(transfer.receive_pieces(sock), target)
            if manifest is None:
                shutil.rmtree(target, ignore_errors=True)
                manifest = self._write(self._read_through_agent(host, folder), target)
        if files.manifest_totals(manifest) != totals:
            raise OSError("its files changed while they were being stored")
        return manifest

    def push(self, host: int, source: Path) -> str:
        """Returns where the copy lies on that host."""
        target = f"{self.inboxes[host]}/{secrets.token_hex(4)}"
        with self._turns:
            if host in self.addresses and files.folder_totals(source)[1] >= _DIRECT_FROM_BYTES:
                with self._falling_back(host), transfer.connect(self._offer(host, os.fsencode(target), False)) as sock:
                    transfer.send_pieces(sock, self._counted(read_pieces(source)))
                    transfer.await_receipt(sock)
                    return target
                target += ".again"  # the first try may still be writing
            return self._write_through_agent(host, read_pieces(source), target)

    def push_to_all(self, source: Path, hosts: Iterable[int]) -> Mapping[int, str]:
        sending = {host: in_background(self.push, host, source) for host in hosts}
        return {host: sent.result() for host, sent in sending.items()}

    def copy_between(self, host: int, folder: bytes, other: int, target: str) -> str:
        """From one host to another, directly where they can connect. Returns where the copy lies."""
        if other in self.addresses:
            with contextlib.suppress(CallError):
                offer = self._offer(other, os.fsencode(target), sends=False)
                self._agents.call_until_done(host, requests.SendFolder(folder, offer.ip, offer.port, offer.secret))
                return target
            target += ".again"  # the first try may still be writing
        for batch in _batches(self._read_through_agent(host, folder)):
            self._agents.call(other, requests.WritePieces(os.fsencode(target), batch))
        return target

    def send_through_agent(self, host: int, pieces: Iterator[Piece], target: str) -> None:
        with self._turns:
            self._write_through_agent(host, pieces, target)

    def _offer(self, host: int, folder: bytes, sends: bool) -> transfer.Offer:
        ip, ports = self.addresses.get(host, ("", None))
        offer: transfer.Offer = self._agents.call(host, requests.OpenTransfer(ip, ports, folder, sends), transfer.Offer)
        return offer

    @contextlib.contextmanager
    def _falling_back(self, host: int) -> Iterator[None]:
        try:
            yield
        except (OSError, CallError):
            self.addresses.pop(host, None)

    def _write(self, pieces: Iterable[Piece], target: Path) -> Manifest:
        writer = FolderWriter(target, durable=True)
        for piece in self._counted(pieces):
            try:
                writer.write(piece)
            except OSError as error:
                raise ControllerError(str(error.strerror or error), error) from None
        return writer.manifest

    def _read_through_agent(self, host: int, folder: bytes) -> Iterator[Piece]:
        request = requests.ReadPieces(secrets.token_hex(8), folder)
        while True:
            yield from (pieces := self._agents.call(host, request, list[Piece]))
            if len(pieces) < requests.PIECES_PER_CALL:
                return

    def _write_through_agent(self, host: int, pieces: Iterator[Piece], target: str) -> str:
        for batch in _batches(self._counted(pieces)):
            self._agents.call(host, requests.WritePieces(os.fsencode(target), batch))
        return target

    def _counted(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            self._agents.check_cancelled()
            self.pieces_moved += 1
            yield piece


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Many small files go in one call, since each call waits for a round trip."""
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += max(len(piece.data or b""), files.CHUNK_BYTES // 64)
        if size >= requests.PIECES_PER_CALL * files.CHUNK_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
