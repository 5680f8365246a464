"""Times the links that a job is about to use, so that its traffic can be set against their speed."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from trainwire._net import messages
from trainwire._net.choose import Choice
from trainwire._net.explain.words import Names
from trainwire._net.reach import Reach
from trainwire._net.recheck import listen_on
from trainwire._net.report import Link, Report
from trainwire._net.survey import Cluster, time_links

Speeds = dict[frozenset[str], float]  # Mbit/s, by the addresses at a link's ends


class TimedLink(NamedTuple):
    source: str
    target: str
    interface: str  # on the source
    mbit: float
    mbit_in_use: float | None = None  # by all on that interface, while the job runs


def slowest_link(cluster: Cluster, report: Report, choice: Choice, known: Speeds) -> TimedLink | None:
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


def _time(cluster: Cluster, report: Report, due: list[Link]) -> list[Link]:
    hosts, ips = range(len(report.hosts)), {link.target: (link.ip,) for link in due}
    listening = listen_on(cluster, report, [ips.get(host, ()) for host in hosts], beside_job=False)
    due = [replace(link, port=listening[link.target].ports[0]) for link in due if listening[link.target].ports]
    timed = time_links(cluster, due)
    cluster.exchange(dict.fromkeys(hosts, messages.StopListening()))
    return timed
