"""Leads the hosts through a measurement. Every way into trainwire ends up here."""

from __future__ import annotations

import os
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from msgspec.structs import replace

from trainwire._net import messages, nat, plan
from trainwire._net.choose import NEAR_TIE, Choice, choose
from trainwire._net.explain.causes import library_missing, no_free_port, too_few_to_share
from trainwire._net.explain.confinement import port_in_use
from trainwire._net.explain.diagnose import diagnose
from trainwire._net.pin import pin_with_nccl
from trainwire._net.report import NO_SETTINGS, Backend, Finding, Host, Link, NetworkSettings, Outcome, Report
from trainwire._net.settings import forwarded_variables

REPLY_DEADLINE_S = 60.0
# For each further timing of a loser: the share of the best speed that it must have shown.
# None at first, since one stream on a busy host can show any speed.
_RETIMINGS = (0, 1 / 8, 1 / 8, NEAR_TIE, NEAR_TIE)
# A host that gets through shows its peer its own outside address, which a second round can then try.
_DETOUR_ROUNDS = 2
_MAX_NAMES = 16

R = TypeVar("R", bound=messages.Reply)


@dataclass(frozen=True)
class Contact:
    """What the launcher knows of a host. `Host` explains the fields."""

    known_as: str = ""
    known_ports: tuple[int, ...] = ()
    job_ports: tuple[int, ...] = ()
    also_known_as: tuple[str, ...] = ()


class ProbedHosts(Protocol):
    """Hosts that each run a `Prober` with the same secret."""

    @property
    def contacts(self) -> Sequence[Contact]: ...

    def exchange(self, requests: Mapping[int, messages.Request]) -> Mapping[int, messages.Reply]:
        """Has the named hosts handle their requests at the same time; raises if one does not answer in time."""


def survey(
    cluster: ProbedHosts,
    backend: Backend | None,
    given: NetworkSettings = NO_SETTINGS,
    environ: Mapping[str, str] = os.environ,
    is_guess: bool = False,
    beside_job: bool = False,
) -> Report:
    """Measures the cluster. With no backend named, NCCL is the guess where a host has a GPU.

    A guess refuses no job: if only NCCL could not train, the report is one for Gloo.
    """
    started = time.monotonic()
    hosts = _describe(cluster, messages.Describe(forwarded_variables(environ), given))
    if backend is None:
        backend, is_guess = "nccl" if any(host.has_gpu for host in hosts) else "gloo", True
    report = _survey_for(cluster, backend, hosts, beside_job)
    if is_guess and backend == "nccl" and _gloo_may_fare_better(report):
        for_gloo = _survey_for(cluster, "gloo", hosts, beside_job)
        if choose(for_gloo):
            report = replace(for_gloo, nccl_failure=diagnose(report).findings[0])
    return replace(report, seconds=round(time.monotonic() - started, 3))


def add_checkups(cluster: ProbedHosts, report: Report, choice: Choice | None) -> Report:
    names = tuple(host.name for host in report.hosts[:_MAX_NAMES])
    requests = {
        host: messages.CheckUp(names, pin_with_nccl(report, choice, host) if choice else None)
        for host in range(len(report.hosts))
    }
    replies = ask(cluster, requests, messages.CheckedUp)
    return replace(report, checkups=tuple(reply.checkup for reply in replies))


def _describe(cluster: ProbedHosts, request: messages.Describe) -> tuple[Host, ...]:
    replies = ask(cluster, dict.fromkeys(range(len(cluster.contacts)), request), messages.Described)
    return tuple(replace(reply.host, **vars(contact)) for reply, contact in zip(replies, cluster.contacts, strict=True))


def _survey_for(cluster: ProbedHosts, backend: Backend, hosts: tuple[Host, ...], beside_job: bool) -> Report:
    report = Report(backend, hosts)
    if any(host.lacks_library for host in hosts):
        return replace(report, aborted=library_missing(hosts))
    if len(hosts) > 1:
        report = _measure(cluster, report, beside_job)
        stop_listening(cluster, report)
    return report


def _gloo_may_fare_better(report: Report) -> bool:
    if report.aborted or choose(report):
        return False
    is_confined = any(host.settings.nccl_ifname or host.settings.nccl_family for host in report.hosts)
    return is_confined or choose(replace(report, backend="gloo")) is not None


def _measure(cluster: ProbedHosts, report: Report, beside_job: bool) -> Report:
    hosts, seed = report.hosts, secrets.randbits(16)
    requests = {
        index: plan.plan_listening(report, index, ips, seed, beside_job)
        for index, ips in enumerate(plan.addresses_to_probe(hosts, report.backend))
    }
    listening = ask(cluster, requests, messages.Listening)
    if busy := next(_busy_ports(hosts, listening), None):
        return replace(report, aborted=busy)
    dials, hopeless = plan.plan_dials(hosts, listening)
    report = replace(report, links=(*hopeless, *dial_all(cluster, dict(enumerate(dials)), patient=False)))
    if not _is_sound(report):
        report = _try_detours(cluster, report, listening)
        if not _is_sound(report):
            report = _redial(cluster, report, listening)
            if not _is_sound(report):
                return _add_firewalls(cluster, report)
    report = _add_speeds(cluster, report)
    return replace(report, aborted=too_few_to_share(report))


def _busy_ports(hosts: Sequence[Host], listening: Sequence[messages.Listening]) -> Iterator[Finding]:
    for host, listens in zip(hosts, listening, strict=True):
        if listens.ips and not listens.ports and not host.job_ports:
            yield no_free_port(host)
        yield from (
            port_in_use(host.name, port) for port in host.job_ports if listens.ips and port not in listens.ports
        )


def _is_sound(report: Report) -> bool:
    choice = choose(report)
    return choice is not None and not choice.one_way


def dial_all(cluster: ProbedHosts, dials: Mapping[int, Sequence[messages.Dial]], patient: bool) -> list[Link]:
    requests = {source: messages.DialAll(tuple(planned), patient) for source, planned in dials.items()}
    return [link for reply in ask(cluster, requests, messages.MeasuredSpeeds) for link in reply.links]


def stop_listening(cluster: ProbedHosts, report: Report) -> None:
    cluster.exchange(dict.fromkeys(range(len(report.hosts)), messages.StopListening()))


def _try_detours(cluster: ProbedHosts, report: Report, listening: Sequence[messages.Listening]) -> Report:
    for _ in range(_DETOUR_ROUNDS):
        dials = nat.plan_detours(report, listening)
        working = [link for link in dial_all(cluster, dials, patient=False) if link.ok] if dials else []
        if not working:
            break
        report = _with_links(report, nat.telling_detours(report, working))
        if _is_sound(report):
            break
    return report


def _redial(cluster: ProbedHosts, report: Report, listening: Sequence[messages.Listening]) -> Report:
    """Only now is a silent address worth waiting for, and a failure worth telling apart from others."""
    dials = defaultdict(list, nat.plan_detours(report, listening))
    for link in report.links:
        if link.outcome not in (Outcome.OK, Outcome.OWN_ADDRESS):
            ports, known_ports = listening[link.target].ports, report.hosts[link.target].known_ports
            dials[link.source].append(messages.Dial(link.target, link.ip, ports, known_ports))
    links = dial_all(cluster, dials, patient=True)
    report = _with_links(report, [link for link in links if not link.via])
    return _with_links(report, nat.telling_detours(report, [link for link in links if link.via]))


def _add_speeds(cluster: ProbedHosts, report: Report) -> Report:
    if not (contested := plan.contested_links(report)):
        return report
    report = _time(cluster, report, contested)
    if _spreads(report):  # links may look alike only because the faster was timed at a busy moment
        report = _time(cluster, report, _timed(report))
    for share in _RETIMINGS:
        report = _time(cluster, report, plan.doubtful_links(_timed(report), share))
    return report


def _time(cluster: ProbedHosts, report: Report, due: Sequence[Link]) -> Report:
    return _with_links(report, time_links(cluster, due))


def time_links(cluster: ProbedHosts, due: Sequence[Link]) -> list[Link]:
    timed: list[Link] = []
    for links in plan.in_rounds(due):
        replies = ask(cluster, {link.source: messages.TimeLink(link) for link in links}, messages.MeasuredSpeeds)
        timed += [link for reply in replies for link in reply.links]
    return timed


def _timed(report: Report) -> list[Link]:
    return [link for link in report.links if link.mbit is not None]


def _spreads(report: Report) -> bool:
    choice = choose(report)
    return choice is not None and any(mesh.further for mesh in choice.meshes)


def _add_firewalls(cluster: ProbedHosts, report: Report) -> Report:
    involved = sorted({index for link in report.links if not link.ok for index in (link.source, link.target)})
    replies = ask(cluster, dict.fromkeys(involved, messages.ReadFirewall()), messages.FirewallRead)
    return replace(report, firewalls={index: reply.firewall for index, reply in zip(involved, replies, strict=True)})


def _with_links(report: Report, newer: Sequence[Link]) -> Report:
    if not newer:
        return report
    links = {(link.source, link.target, link.ip): link for link in (*report.links, *newer)}
    return replace(report, links=tuple(links.values()))


def ask(cluster: ProbedHosts, requests: Mapping[int, messages.Request], kind: type[R]) -> list[R]:
    replies = cluster.exchange(requests)
    checked: list[R] = []
    for index in requests:
        reply = replies[index]
        if not isinstance(reply, kind):
            raise ConnectionError(f"host {index} answered {type(reply).__name__} where {kind.__name__} was due")
        checked.append(reply)
    return checked
