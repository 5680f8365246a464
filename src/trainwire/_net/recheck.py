"""Tries again only the links that a running job uses."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

from trainwire._net import messages, plan
from trainwire._net.choose import Choice
from trainwire._net.explain.words import Names, listing
from trainwire._net.report import Link, Report
from trainwire._net.survey import Cluster, ask


def broken_links(cluster: Cluster, report: Report, choice: Choice) -> list[Link]:
    """Those that worked when `report` was made, and no longer do."""
    hosts = range(len(report.hosts))
    chosen = [choice.ips_of(host) for host in hosts]
    used = [link for link in report.links if link.ok and link.ip in chosen[link.target]]
    if not used:
        return []
    listening = listen_on(cluster, report, chosen)
    # A host whose range of ports is full cannot be tried, which is no fault of its links.
    used = [link for link in used if listening[link.target].ports or not listening[link.target].ips]
    dials: dict[int, list[messages.Dial]] = {host: [] for host in hosts}
    for link in used:
        if link.ip in listening[link.target].ips:
            dials[link.source].append(messages.Dial(link.target, link.ip, listening[link.target].ports, via=link.via))
    replies = ask(cluster, {host: messages.DialAll(tuple(dials[host]), True) for host in hosts}, messages.Measured)
    cluster.exchange(dict.fromkeys(hosts, messages.StopListening()))
    working = {(link.source, link.target, link.ip) for reply in replies for link in reply.links if link.ok}
    return [link for link in used if (link.source, link.target, link.ip) not in working]


def listen_on(cluster: Cluster, report: Report, ips: Sequence[tuple[str, ...]]) -> list[messages.Listening]:
    """Has each host listen on its `ips`, at one port of those that the job may use, until `StopListening`."""
    seed = secrets.randbits(16)
    requests = {
        index: messages.Listen(index, ips[index], plan.ports_to_probe(host, report.backend, seed)[:1])
        for index, host in enumerate(report.hosts)
    }
    return ask(cluster, requests, messages.Listening)


def describe_broken(links: list[Link], names: Names) -> str:
    return listing([f"{names[link.source]} no longer reaches {names[link.target]} at {link.ip}" for link in links])
