"""Tries again only the links that a running job uses."""

from __future__ import annotations

import secrets

from trainwire._net import messages, plan
from trainwire._net.choose import Choice
from trainwire._net.explain.words import Names, listing
from trainwire._net.report import Link, Report
from trainwire._net.survey import Cluster, ask


def broken_links(cluster: Cluster, report: Report, choice: Choice) -> list[Link]:
    """Those that worked when `report` was made, and no longer do."""
    hosts, seed = range(len(report.hosts)), secrets.randbits(16)
    chosen = [choice.ips_of(host) for host in hosts]
    used = [link for link in report.links if link.ok and link.ip in chosen[link.target]]
    if not used:
        return []
    ports = [plan.ports_to_probe(host, report.backend, seed)[:1] for host in report.hosts]
    listening = ask(
        cluster, {host: messages.Listen(host, chosen[host], ports[host]) for host in hosts}, messages.Listening
    )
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


def describe_broken(links: list[Link], names: Names) -> str:
    return listing([f"{names[link.source]} no longer reaches {names[link.target]} at {link.ip}" for link in links])
