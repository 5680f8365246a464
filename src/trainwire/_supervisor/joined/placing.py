"""Turns a meeting's report into each process's placing."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated

import msgspec

from trainwire._errors import NetworkError
from trainwire._hosts.joined.commands import CommandProvider
from trainwire._hosts.launchers.job import AlreadyRunningError, LaunchedJob, Placing, Rendezvous, RendezvousError
from trainwire._net import messages
from trainwire._net.choose import Choice
from trainwire._net.explain import codes
from trainwire._net.explain.causes import library_missing
from trainwire._net.explain.render import describe_choice
from trainwire._net.explain.verdict import NetworkVerdict, judge
from trainwire._net.explain.words import count
from trainwire._net.inventory import describe_host
from trainwire._net.names import LOOKUP_S, resolve
from trainwire._net.nat import lookalikes, outside_address
from trainwire._net.pin import OFF_PROXY, Pin, pin_for, unmeasured_pin
from trainwire._net.probe.sockets import route_source
from trainwire._net.report import Record, Report, parse_ip
from trainwire._net.settings import read_settings
from trainwire._net.survey import ask
from trainwire._net.timing import TimedLink, slowest_link
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.joined.meeting import Meeting, MeetingOptions, tensorflow_ports

# TF_CONFIG for more would not fit the 128 KiB that Linux allows one variable.
_MAX_TF_TASKS = 2000
_NO_PIN = Pin((), OFF_PROXY)
_ANY_OUTSIDE_IP = "192.0.2.1"  # only looked up in the routing table
# How a host dials itself where its own address, at most ports, means another host.
_LOOPBACK = {4: "127.0.0.1", 6: "::1"}


class Admission(Record, frozen=True):
    """What one process takes from the meeting."""

    placing: Placing | None  # None: the job cannot start
    lines: tuple[str, ...] = ()
    error: str = ""  # with a placing: what to say if the job then fails to start
    code: str = ""
    watcher: Annotated[str, msgspec.Meta(pattern=r"^[\w-]{0,64}$")] = ""  # the name of its socket on this host
    starts_watcher: bool = False


def admit(meeting: Meeting, on_measured: Callable[[NetworkVerdict, TimedLink | None], None] | None = None) -> Admission:
    """Holds the meeting. To have the job watched, give `on_measured`, which rank 0 calls."""
    job, options = meeting.job, meeting.options
    if job.alone:
        return Admission(Placing(0, 1, 0, 1, 0, _NO_PIN, "", (), ()))

    def conclude(hosts: CommandProvider, agents: Agents, report: Report) -> list[bytes]:
        if len(hosts.hellos) == 1 < job.rendezvous.size:  # loopback would shut out the hosts that join later
            return [msgspec.msgpack.encode(_unmeasured(job.rendezvous, options, 0, "no other host has come yet"))]
        verdict = judge(report)
        admissions = _admissions(hosts, agents, job, verdict)
        if on_measured and verdict.choice:
            link = slowest_link(agents, report, verdict.choice, {})
            on_measured(_sparing_task_ports(hosts, verdict, admissions[0].placing), link)
            admissions = _with_watchers(hosts, admissions)
        return [msgspec.msgpack.encode(admission) for admission in admissions]

    try:
        return msgspec.msgpack.decode(meeting.hold(conclude), type=Admission)
    except AlreadyRunningError:
        return _unmeasured(job.rendezvous, options, 1, "the job is running already")
    except RendezvousError as error:
        return _refusal(Report("gloo", (), aborted=error.finding))


def _refusal(report: Report) -> Admission:
    error = judge(report).error()
    return Admission(None, error=str(error), code=error.code)


def _sparing_task_ports(hosts: CommandProvider, verdict: NetworkVerdict, placing: Placing | None) -> NetworkVerdict:
    """So that later probes keep off the ports in TF_CONFIG, whichever framework was guessed."""
    if not (placing and placing.ports):
        return verdict
    described = tuple(
        msgspec.structs.replace(host, known_ports=tuple({*host.known_ports, *(placing.ports[rank] for rank in ranks)}))
        for host, ranks in zip(verdict.report.hosts, hosts.ranks_of_host, strict=True)
    )
    return replace(verdict, report=msgspec.structs.replace(verdict.report, hosts=described))


def _with_watchers(hosts: CommandProvider, admissions: Sequence[Admission]) -> list[Admission]:
    token = secrets.token_hex(8)
    return [
        msgspec.structs.replace(
            admission, watcher=f"trainwire-{token}-{host}", starts_watcher=rank == hosts.ranks_of_host[host][0]
        )
        for rank, (admission, host) in enumerate(zip(admissions, hosts.host_of_rank, strict=True))
    ]


def _unmeasured(rendezvous: Rendezvous, options: MeetingOptions, rank: int, because: str) -> Admission:
    """For a host of an elastic job with nobody to measure against: the address that leads to the rendezvous."""
    store_ip = next(iter(resolve(rendezvous.leader_hosts[0], LOOKUP_S) or ()), "127.0.0.1")
    host = describe_host(read_settings(os.environ, options.network._settings()))
    if host.lacks_library:
        return _refusal(Report("gloo", (host,), aborted=library_missing([host])))
    if not (pin := unmeasured_pin(host, options.backend, route_source(store_ip), route_source(_ANY_OUTSIDE_IP))):
        return _refusal(Report("gloo", (host,)))
    using = f"{'the public address ' * parse_ip(pin.ips[0]).is_global}{pin.ips[0]}"
    line = f"{because}, so nothing was measured; using {using} on {pin.variables['GLOO_SOCKET_IFNAME']}"
    return Admission(Placing(rank, 1, 0, 1, rank, pin, store_ip, (), ()), (line,))


def _admissions(hosts: CommandProvider, agents: Agents, job: LaunchedJob, verdict: NetworkVerdict) -> list[Admission]:
    if verdict.choice and job.rendezvous.is_elastic:  # all need as many devices, and a latecomer is not measured
        verdict = replace(verdict, choice=verdict.choice.on_one_network())
    report, choice, size = verdict.report, verdict.choice, len(hosts.hellos)
    error = verdict.error() if verdict.diagnosis.findings else NetworkError("")
    if choice:
        pins = [pin_for(report, choice, host) for host in range(len(report.hosts))]
        members = count(size, "member") + " on " if size > len(pins) else ""
        lines = (
            f"{members}{count(len(pins), 'host')} by {job.source}, {describe_choice(report, choice)}",
            *verdict.warnings(),
        )
    elif error.code == codes.BEHIND_NAT and job.rendezvous.tasks and not any(link.via for link in report.links):
        # TensorFlow dials what is listed, so forwarded ports can carry it.
        pins = [_NO_PIN] * len(report.hosts)
        lines = ("the hosts are behind NAT, so the other tasks' addresses in TF_CONFIG stay as they are, unchecked",)
    else:
        return [Admission(None, error=str(error), code=error.code)] * size

    ips = _task_ips(hosts, choice) if choice and size <= _MAX_TF_TASKS else [()] * len(pins)
    ports = _task_ports(hosts, agents, job, pins) if ips[0] else ()
    store_ips, connect_error = _store_ips(hosts, verdict), verdict.connect_error()
    admissions = {}
    for node, ranks in enumerate(_nodes(hosts)):
        host = hosts.host_of_rank[ranks[0]]
        for local_rank, rank in enumerate(ranks):
            placing = Placing(rank, size, local_rank, len(ranks), node, pins[host], store_ips[host], ips[host], ports)
            admissions[rank] = Admission(placing, lines if rank == hosts.ranks_of_host[host][0] else (), connect_error)
    return [admissions[rank] for rank in range(size)]


def _nodes(hosts: CommandProvider) -> list[list[int]]:
    """The ranks that count as one node. LOCAL_RANK picks a GPU, so it counts only those that choose from the same."""
    nodes: dict[tuple[str, str], list[int]] = {}
    for rank, hello in enumerate(hosts.hellos):
        nodes.setdefault((hello.machine, hello.devices), []).append(rank)
    return list(nodes.values())


def _task_ips(hosts: CommandProvider, choice: Choice) -> list[tuple[str, ...]]:
    """By host: where it dials each rank. TensorFlow listens everywhere, so NAT needs no more than this."""
    picks = choice.meshes[0].picks
    if not any(pick.is_translated for pick in picks):
        return [tuple(picks[host].address.ip for host in hosts.host_of_rank)] * len(picks)
    views = [[outside_address(pick, caller) or pick.address.ip for pick in picks] for caller in range(len(picks))]
    for host in lookalikes(picks):
        views[host][host] = _LOOPBACK[picks[host].address.family]
    return [tuple(view[host] for host in hosts.host_of_rank) for view in views]


def _task_ports(hosts: CommandProvider, agents: Agents, job: LaunchedJob, pins: Sequence[Pin]) -> tuple[int, ...]:
    ports = tensorflow_ports(hosts, job)
    requests = {
        host: messages.FindPorts(len(hosts.ranks_of_host[host]), pin.ports)
        for host, pin in enumerate(pins)
        if pin.ports and not job.rendezvous.tasks
    }
    for host, found in zip(requests, ask(agents, requests, messages.FoundPorts), strict=True):
        for rank, port in zip(hosts.ranks_of_host[host], found.ports, strict=True):
            ports[rank] = port
    return tuple(ports)


def _store_ips(hosts: CommandProvider, verdict: NetworkVerdict) -> list[str]:
    """By host. The rendezvous has proved the job's port on the address where it took place, so that stays if sound."""
    if not verdict.choice:
        return [""] * len(hosts.ranks_of_host)
    pick = verdict.choice.meshes[0].picks[0]
    links = {(link.source, link.ip): link for link in verdict.report.links if link.target == 0}
    ips = [_LOOPBACK[pick.address.family] if 0 in lookalikes(verdict.choice.picks) else pick.address.ip]
    for host, ranks in enumerate(hosts.ranks_of_host[1:], 1):
        met_at = hosts.hellos[ranks[0]].sees_leader_as
        is_sound = (host, met_at) in links and links[host, met_at].ok
        ips.append(met_at if is_sound or host in pick.blocked or outside_address(pick, host) else pick.address.ip)
    return ips
