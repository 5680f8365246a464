"""Times the links that a job is about to use, and tries them again while it runs."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from trainwire._net import messages, plan
from trainwire._net.choose import Choice
from trainwire._net.explain.words import Names, listing
from trainwire._net.reach import Reach
from trainwire._net.report import Host, Link, Outcome, Report
from trainwire._net.survey import ProbedHosts, ask, dial_all, stop_listening, time_links

Speeds = dict[frozenset[str], float]  # Mbit/s, by the addresses at a link's ends


class TimedLink(NamedTuple):
    source: str
    target: str
    interface: str  # on the source
    mbit: float
    mbit_in_use: float | None = None  # by all on that interface, while the job runs


def slowest_link(cluster: ProbedHosts, report: Report, choice: Choice, known: Speeds) -> TimedLink | None:
    """Of the ring in which collectives pass data on. It times only what is not `known`, and adds that."""
    if report.tunnels or choice.one_way:
        return None
    picks, reach = choice.meshes[0].picks, Reach(report)
    ring = [
        link
        for pick in picks
        for link in pick.links
        if link.ok and (link.source + 1) % len(picks) == link.target and link.source_ip
    ][-1 if len(picks) == 2 else 0 :]  # a link is timed in both directions
    timed_already = {reach.path(link): link.mbit for link in report.links if link.mbit}
    known.update({_ends(link): mbit for link in ring if (mbit := timed_already.get(reach.path(link)))})
    if due := [link for link in ring if _ends(link) not in known]:
        known.update({_ends(link): link.mbit for link in _time(cluster, report, due) if link.mbit})
    if not (timed := [link for link in ring if _ends(link) in known]):
        return None
    slowest, names = min(timed, key=lambda link: known[_ends(link)]), Names(report.hosts)
    return TimedLink(names[slowest.source], names[slowest.target], slowest.interface, known[_ends(slowest)])


def _ends(link: Link) -> frozenset[str]:
    return frozenset((link.source_ip, link.via or link.ip))


def _time(cluster: ProbedHosts, report: Report, due: list[Link]) -> list[Link]:
    hosts, ips = range(len(report.hosts)), {link.target: (link.ip,) for link in due}
    listening = _listen_on(cluster, report, [ips.get(host, ()) for host in hosts], beside_job=False)
    due = [replace(link, port=listening[link.target].ports[0]) for link in due if listening[link.target].ports]
    timed = time_links(cluster, due)
    stop_listening(cluster, report)
    return timed


# Tries again only the links that a running job uses.


def broken_links(cluster: ProbedHosts, report: Report, choice: Choice) -> list[Link]:
    """Those that worked when `report` was made, and no longer do."""
    hosts = range(len(report.hosts))
    chosen = [choice.ips_of(host) for host in hosts]
    used = [link for link in report.links if link.ok and link.ip in chosen[link.target]]
    if not used:
        return []
    listening = _listen_on(cluster, report, chosen, beside_job=True)
    # A host whose range of ports is full cannot be tried, which is no fault of its links.
    used = [link for link in used if listening[link.target].ports or not listening[link.target].ips]
    dials: dict[int, list[messages.Dial]] = {host: [] for host in hosts}
    for link in used:
        if link.ip in listening[link.target].ips:
            ports, job_ports = listening[link.target].ports, report.hosts[link.target].job_ports
            dials[link.source].append(messages.Dial(link.target, link.ip, ports, job_ports[:1], link.via))
    tried = dial_all(cluster, dials, patient=True)
    stop_listening(cluster, report)
    working = {(link.source, link.target, link.ip) for link in tried if _may_work(link, report.hosts[link.target])}
    return [link for link in used if (link.source, link.target, link.ip) not in working]


def _may_work(link: Link, target: Host) -> bool:
    """A job's fixed ports may be the only open ones, and they refuse a knock until the job listens on them."""
    return link.ok or (bool(target.job_ports) and (link.open_port is not None or link.outcome is Outcome.REFUSED))


def _listen_on(
    cluster: ProbedHosts, report: Report, ips: Sequence[tuple[str, ...]], beside_job: bool
) -> list[messages.Listening]:
    """Has each host listen on its `ips`, at one port, until `StopListening`."""
    seed = secrets.randbits(16)
    planned = [plan.plan_listening(report, index, own, seed, beside_job) for index, own in enumerate(ips)]
    requests = {request.index: replace(request, ports=request.ports[:1]) for request in planned}
    return ask(cluster, requests, messages.Listening)


def describe_broken(links: list[Link], names: Names) -> str:
    return listing([f"{names[link.source]} no longer reaches {names[link.target]} at {link.ip}" for link in links])
