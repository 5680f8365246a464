"""Writes the commands that let the job's hosts, and nobody else, reach the ports that the job needs."""

from __future__ import annotations

import ipaddress
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from trainwire._net.plan import ALL_PAIRS_UP_TO
from trainwire._net.reach import Option
from trainwire._net.report import Firewall, Fix, Link, Report, family_of, parse_ip

_TAILORED_UP_TO = 4


def firewall_fixes(report: Report, picks: Sequence[Option], failed: Sequence[Link]) -> list[Fix]:
    peers: dict[tuple[int, str], set[str]] = defaultdict(set)
    for link in failed:
        peers[link.target, "input"].add(link.seen_as or link.source_ip or picks[link.source].address.ip)
        peers[link.source, "output"].add(link.via or link.ip)
    everyone = []
    if len({link.target for link in failed}) > _TAILORED_UP_TO or len(picks) > ALL_PAIRS_UP_TO:
        # One command for all hosts, which also covers the pairs that a sample left out.
        everyone = _collapse({pick.address.ip for pick in picks}.union(*peers.values()))

    targets = [report.hosts[link.target] for link in failed]
    needed = {port for host in targets for port in host.job_ports or host.port_range}
    ports = (min(needed), max(needed))
    where: dict[str, list[int]] = defaultdict(list)
    for (host, hook), ips in sorted(peers.items()):
        for command in _commands(report.firewalls.get(host, Firewall()), hook, everyone or _collapse(ips), ports):
            where[command].append(host)

    elsewhere = "If the filter is elsewhere" if where else "No host has a firewall of its own, so look between them"
    advice = f"{elsewhere} (a security group, router or network policy): allow TCP {span_of(ports)} among the hosts."
    return [*(Fix(command, tuple(hosts)) for command, hosts in where.items()), Fix(advice)]


def span_of(ports: Sequence[int]) -> str:
    return str(ports[0]) if min(ports) == max(ports) else f"{min(ports)}-{max(ports)}"


def _collapse(ips: Iterable[str]) -> list[str]:
    addresses: list[Any] = [parse_ip(ip) for ip in ips]
    same_family = [address for address in addresses if address.version == addresses[0].version]
    blocks = ipaddress.collapse_addresses(same_family)
    return [str(block.network_address if block.num_addresses == 1 else block) for block in blocks]


def _commands(firewall: Firewall, hook: str, peers: list[str], ports: tuple[int, int]) -> list[str]:
    span = span_of(ports)
    colon_span = span.replace("-", ":")
    six = family_of(peers[0]) == 6
    inbound = hook == "input"
    iptables = (
        f"sudo {'ip6tables' if six else 'iptables'} -I {hook.upper()} -p tcp "
        f"{'-s' if inbound else '-d'} {','.join(peers)} --dport {colon_span} -j ACCEPT"
    )
    if firewall.chains is None and not inbound:
        return []
    if firewall.manager == "ufw":
        return [f"sudo ufw prepend allow proto tcp from {peer} to any port {colon_span}" for peer in peers]
    if firewall.manager == "firewalld":
        rule = "rule family={} source address={} port port={} protocol=tcp accept"
        family = "ipv6" if six else "ipv4"
        return [f"sudo firewall-cmd --add-rich-rule='{rule.format(family, peer, span)}'" for peer in peers]
    if firewall.chains is None:
        return [iptables]

    # In nftables a packet must pass every chain on its hook, so each one needs the rule.
    protocol = "ip6" if six else "ip"
    addresses = peers[0] if len(peers) == 1 else shlex.quote("{ " + ", ".join(peers) + " }")
    match = f"{protocol} {'saddr' if inbound else 'daddr'} {addresses} tcp dport {span} accept"
    return [
        iptables
        if (chain.table, chain.name) == ("filter", hook.upper()) and chain.family == protocol
        else f"sudo nft insert rule {shlex.join([chain.family, chain.table, chain.name])} {match}"
        for chain in firewall.chains
        if chain.hook == hook and chain.family in ("inet", protocol)
    ]
