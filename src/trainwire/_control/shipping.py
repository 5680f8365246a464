"""Sends files from the driver to the hosts that lack them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from trainwire._control.crew import START_DEADLINE_S, Crew
from trainwire._engines.base import Notify
from trainwire._errors import TrainingFailedError
from trainwire._storage.files import Piece, read_files, read_pieces
from trainwire._worker.agent import HostAgent
from trainwire._worker.working_directory import list_working_directory


def ship_working_directory(crew: Crew, notify: Notify) -> None:
    listing = list_working_directory()
    calls = {
        host: crew.engine.submit(host, HostAgent.has_working_directory, listing) for host in range(len(crew.hosts))
    }
    lacking = [host for host, has in crew.gather(calls, "start", START_DEADLINE_S).items() if not has]
    if not lacking:
        return
    if excess := listing.excess():
        raise TrainingFailedError(
            f"{listing.root} is missing on {crew.names.of(lacking)}, and holds {excess}, which is too much to send. "
            "Run from a smaller folder, or put it on shared storage."
        )
    copies = _send(crew, lacking, HostAgent.receive_working_directory, read_files(listing.root, listing.entries))
    for host in lacking[:3]:
        notify(f"{crew.names[host]} works in a copy of {listing.root}, which stays at {copies[host]}")


def ship_checkpoint(crew: Crew, hosts: Sequence[int], folder: Path) -> dict[int, str]:
    return _send(crew, hosts, HostAgent.receive_checkpoint, read_pieces(folder)) if hosts else {}


def _send(
    crew: Crew, hosts: Sequence[int], receive: Callable[[HostAgent, Piece], str], pieces: Iterable[Piece]
) -> dict[int, str]:
    """Returns where each host put them."""
    places: dict[int, str] = {}
    for piece in pieces:
        calls = {host: crew.engine.submit(host, receive, piece) for host in hosts}
        places = crew.gather(calls, "receive files", START_DEADLINE_S)
    return places
