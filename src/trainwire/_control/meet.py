"""Hosts that the user's own launcher started meet, measure, and each get their placing."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import msgspec

from trainwire._config import NetworkConfig
from trainwire._errors import NetworkError
from trainwire._launchers.job import LaunchedJob, Placing
from trainwire._launchers.tf_config import check_lists_agree
from trainwire._net.explain import codes
from trainwire._net.explain.render import describe_choice
from trainwire._net.explain.verdict import Verdict, judge
from trainwire._net.explain.words import count
from trainwire._net.meeting.calling import LOOKUP_S, listen_for_calls
from trainwire._net.meeting.chair import Chair, convene
from trainwire._net.meeting.member import attend
from trainwire._net.meeting.terms import ANY_RANK, MeetingError, Notify, Terms, failure
from trainwire._net.names import resolve
from trainwire._net.pin import Pin, pin_for
from trainwire._net.probe.sockets import can_bind
from trainwire._net.report import Backend, Record, Report
from trainwire._net.survey import survey

# TF_CONFIG for more would not fit the 128 KiB that Linux allows one variable.
_MAX_TF_TASKS = 2000
_NO_PIN = Pin((), {"grpc_proxy": ""})


class Note(Record, frozen=True):
    """What each member tells the chair."""

    purpose: str
    seats: tuple[tuple[str, str, int], ...]


class Outcome(Record, frozen=True):
    placing: Placing | None
    lines: tuple[str, ...] = ()
    error: str = ""  # with a placing: what to say if the job then fails to start
    code: str = ""


def meet(job: LaunchedJob, backend: Backend | None, network: NetworkConfig, notify: Notify) -> Outcome:
    """Raises NetworkError, with the same text on every host."""
    if job.alone:
        return Outcome(Placing(0, 1, 0, 1, 0, _NO_PIN, "", (), ()))

    def lead(chair: Chair, notes: Sequence[Note]) -> list[bytes]:
        report = measure(chair, job, backend, network)
        return [msgspec.msgpack.encode(outcome) for outcome in _outcomes(chair, job, judge(report))]

    try:
        outcome = msgspec.msgpack.decode(hold_meeting(job.terms, "train", lead, notify), type=Outcome)
    except MeetingError as error:
        raise judge(Report("gloo", (), aborted=error.finding)).error() from None
    if outcome.placing is None:
        raise NetworkError(outcome.error, outcome.code)
    for line in outcome.lines:
        notify(line)
    return outcome


def hold_meeting(
    terms: Terms, purpose: str, lead: Callable[[Chair, Sequence[Note]], Sequence[bytes]], notify: Notify
) -> bytes:
    """Returns this process's share of what `lead`, which runs on rank 0 alone, returns. Raises MeetingError."""
    note = Note(purpose, tuple((seat.label, seat.host, seat.port) for seat in terms.seats))
    terms, listener = dataclasses.replace(terms, note=msgspec.msgpack.encode(note)), None
    if terms.rank == ANY_RANK and any(map(can_bind, resolve(terms.chair_hosts[0], LOOKUP_S) or ())):
        with contextlib.suppress(MeetingError):  # of several processes on that host, the first takes the chair
            listener = listen_for_calls(terms.port)
            terms = dataclasses.replace(terms, rank=0)
    if terms.rank:
        return attend(terms, notify)
    with convene(terms, notify, listener) as chair:
        return chair.conclude(lead(chair, _checked_notes(chair, purpose)))


def measure(chair: Chair, job: LaunchedJob, backend: Backend | None, network: NetworkConfig) -> Report:
    backend = backend or ("grpc" if job.is_tensorflow else None)
    if backend == "grpc":
        ports = _tensorflow_ports(chair, job.terms)
        chair.contacts = [
            dataclasses.replace(contact, job_ports=tuple(ports[rank] for rank in ranks))
            for contact, ranks in zip(chair.contacts, chair.ranks_of_host, strict=True)
        ]
    return survey(chair, backend, tuple(network.use), tuple(network.avoid))


def _checked_notes(chair: Chair, purpose: str) -> list[Note]:
    notes = []
    for join in chair.joins:
        try:
            notes.append(msgspec.msgpack.decode(join.note, type=Note))
        except msgspec.DecodeError:
            notes.append(Note("unknown", ()))
        if (notes[-1].purpose == "train") != (purpose == "train") or len(notes[-1].seats) != len(notes[0].seats):
            raise failure(
                codes.HOSTS_DISAGREE,
                f"{join.name} and {chair.joins[0].name} run different commands",
                "One runs the doctor and the other a job, or only one of them has TF_CONFIG.",
                "Run the same command on every host.",
            )
    check_lists_agree([note.seats for note in notes], [join.name for join in chair.joins])
    return notes


def _tensorflow_ports(chair: Chair, terms: Terms) -> list[int]:
    if terms.seats:
        return [seat.port for seat in terms.seats]
    return [terms.port + chair.ranks_of_host[host].index(rank) for rank, host in enumerate(chair.host_of_rank)]


def _outcomes(chair: Chair, job: LaunchedJob, verdict: Verdict) -> list[Outcome]:
    report, choice, size = verdict.report, verdict.choice, len(chair.joins)
    error = verdict.error() if verdict.diagnosis.findings else NetworkError("")
    if choice:
        pins = [pin_for(report, choice, host) for host in range(len(report.hosts))]
        members = count(size, "member") + " on " if size > len(pins) else ""
        lines = (
            f"{members}{count(len(pins), 'host')} by {job.source}, {describe_choice(report, choice)}",
            *verdict.warnings(),
        )
        ips = tuple(pins[host].ips[0] for host in chair.host_of_rank) if size <= _MAX_TF_TASKS else ()
    elif error.code == codes.BEHIND_NAT and job.terms.seats:
        # TensorFlow dials what is listed, so forwarded ports can carry it.
        pins, ips = [_NO_PIN] * len(report.hosts), ()
        lines = ("the hosts are behind NAT, so the addresses in TF_CONFIG stay as they are, unchecked",)
    else:
        return [Outcome(None, error=str(error), code=error.code)] * size

    ports = tuple(_tensorflow_ports(chair, job.terms)) if ips else ()
    store_ips = _store_ips(chair, verdict)
    outcomes = []
    for rank, host in enumerate(chair.host_of_rank):
        here = chair.ranks_of_host[host]
        placing = Placing(rank, size, here.index(rank), len(here), host, pins[host], store_ips[host], ips, ports)
        outcomes.append(Outcome(placing, lines if rank == here[0] else (), str(error) if choice else ""))
    return outcomes


def _store_ips(chair: Chair, verdict: Verdict) -> list[str]:
    """By host. The meeting has proved the job's port on the address where it took place, so that stays if sound."""
    if not verdict.choice:
        return [""] * len(chair.ranks_of_host)
    pick = verdict.choice.meshes[0].picks[0]
    links = {(link.source, link.ip): link for link in verdict.report.links if link.target == 0}
    ips = [pick.address.ip]
    for host, ranks in enumerate(chair.ranks_of_host[1:], 1):
        met_at = chair.joins[ranks[0]].sees_chair_as
        is_sound = (host, met_at) in links and links[host, met_at].ok
        ips.append(met_at if is_sound or host in pick.blocked else pick.address.ip)
    return ips
