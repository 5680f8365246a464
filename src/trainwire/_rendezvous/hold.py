"""Hosts that the user's own launcher started meet, check that they agree, and measure."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from trainwire._hosts.launchers.job import (
    ANY_RANK,
    JobSpec,
    LaunchedJob,
    LeaderIsHereError,
    Notify,
    RendezvousError,
    failure,
)
from trainwire._hosts.launchers.tf_config import check_lists_agree
from trainwire._net.explain import codes
from trainwire._net.names import LOOKUP_S, resolve
from trainwire._net.probe.sockets import can_bind
from trainwire._net.report import Backend, Record, Report
from trainwire._net.settings import PORTS_VARIABLE, forwarded_variables, own_settings
from trainwire._net.survey import survey
from trainwire._rendezvous.calling import listen_for_calls
from trainwire._rendezvous.kept import KeptOpen
from trainwire._rendezvous.leader import Leader, lead_rendezvous
from trainwire._rendezvous.member import attend
from trainwire._run.config import NetworkConfig

TRAIN = "train"  # any other purpose is a style of the doctor's
_SAME_RANGE = " The default port follows from the range of ports, so give all the same range, or name a port."

Lead = Callable[[Leader, Report, Sequence[str]], Sequence[bytes]]


@dataclass(frozen=True)
class RendezvousOptions:
    backend: Backend | None
    network: NetworkConfig
    timeout_s: float
    runs_collectives: bool = False


class _Note(Record, frozen=True):
    purpose: str
    backend: Backend | None = None
    seats: tuple[tuple[str, str, int], ...] = ()
    has_range: bool = False
    runs_collectives: bool = False


def launch_environ(network: NetworkConfig) -> dict[str, str]:
    """What to read the job from: its default port lies in the range, however that was given."""
    ports = network._settings().ports
    return {**os.environ, **({PORTS_VARIABLE: f"{ports[0]}-{ports[1]}"} if ports else {})}


def hold_rendezvous(
    job: LaunchedJob, options: RendezvousOptions, purpose: str, lead: Lead, notify: Notify, kept: KeptOpen | None = None
) -> bytes:
    """`lead` runs on rank 0, and gets each rank's purpose. Returns this rank's share of its answers."""
    forwarded_variables(os.environ)  # refuses a malformed setting before any host is kept waiting
    given = options.network._settings()
    has_range = own_settings(os.environ, given).ports is not None
    seats = tuple((seat.label, seat.host, seat.port) for seat in job.terms.seats)
    note = msgspec.msgpack.encode(_Note(purpose, options.backend, seats, has_range, options.runs_collectives))
    advice = job.terms.how_to_start + _SAME_RANGE * has_range
    terms = replace(job.terms, note=note, timeout_s=options.timeout_s, given=given, how_to_start=advice)
    terms = replace(terms, may_check=options.runs_collectives)
    terms, listener = _lead_if_due(terms, notify) if terms.rank == ANY_RANK else (terms, None)
    if terms.rank:
        with contextlib.suppress(LeaderIsHereError):
            return attend(terms, notify, may_be_leader=has_range and terms.rank == ANY_RANK, kept=kept)
        terms = replace(terms, rank=0)

    with lead_rendezvous(terms, notify, listener) as leader:
        notes = _checked_notes(leader)
        backend = next((note.backend for note in notes if note.backend), "grpc" if job.is_tensorflow else None)
        if backend == "grpc":
            ports = tensorflow_ports(leader, terms)
            leader.contacts = [
                contact
                if notes[ranks[0]].has_range and not seats
                else replace(contact, job_ports=tuple(ports[rank] for rank in ranks))
                for contact, ranks in zip(leader.contacts, leader.ranks_of_host, strict=True)
            ]
        return leader.conclude(lead(leader, survey(leader, backend, given), [note.purpose for note in notes]))


def tensorflow_ports(leader: Leader, terms: JobSpec) -> list[int]:
    """By rank. A host that has a range takes others, unless TF_CONFIG lists them."""
    if terms.seats:
        return [seat.port for seat in terms.seats]
    return [terms.port + leader.ranks_of_host[host].index(rank) for rank, host in enumerate(leader.host_of_rank)]


def _lead_if_due(terms: JobSpec, notify: Notify) -> tuple[JobSpec, socket.socket | None]:
    """Where ranks are not given, the first process on the endpoint's own host becomes the leader."""
    name, deadline = terms.leader_hosts[0], time.monotonic() + terms.timeout_s
    ips = ("127.0.0.1",) if name == socket.gethostname() else resolve(name, LOOKUP_S)
    if not ips:
        notify(f"waiting up to {terms.timeout_s:.0f} s for the name {name} to resolve")
    while not ips and time.monotonic() < deadline:
        time.sleep(1)
        ips = resolve(name, LOOKUP_S)
    if any(map(can_bind, ips or ())):
        with contextlib.suppress(RendezvousError):
            return replace(terms, rank=0), listen_for_calls(terms.port)
    return terms if ips else replace(terms, timeout_s=1.0), None


def _checked_notes(leader: Leader) -> list[_Note]:
    notes = [_read_note(join.note) for join in leader.joins]
    first = notes[0]
    for join, note in zip(leader.joins, notes, strict=True):
        same_purpose = (note.purpose == TRAIN) == (first.purpose == TRAIN)
        if not same_purpose or len(note.seats) != len(first.seats) or len({note.backend, first.backend} - {None}) > 1:
            raise failure(
                codes.HOSTS_DISAGREE,
                f"{join.name} and {leader.joins[0].name} run different commands",
                "One runs the doctor and the other a job, only one has TF_CONFIG, or their backends differ.",
                "Run the same command on every host.",
            )
        if note.runs_collectives != first.runs_collectives:
            raise failure(
                codes.HOSTS_DISAGREE,
                f"only one of {join.name} and {leader.joins[0].name} was given --collectives",
                "A host lends its devices to the check only if its own command asks for that.",
                "Run the same command on every host.",
            )
    check_lists_agree([note.seats for note in notes], [join.name for join in leader.joins])
    return notes


def _read_note(data: bytes) -> _Note:
    try:
        return msgspec.msgpack.decode(data, type=_Note)
    except msgspec.DecodeError:
        return _Note("unknown")
