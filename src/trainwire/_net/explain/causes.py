"""For each kind of fault: what was observed, what is inferred, and what to do."""

from __future__ import annotations

import ipaddress
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from trainwire._net.choose import choose
from trainwire._net.explain import codes
from trainwire._net.explain.words import Names, listing, span_of
from trainwire._net.nat import lookalikes, port_shares, sighted_addresses
from trainwire._net.plan import ALL_PAIRS_UP_TO
from trainwire._net.reach import Option, count_holders
from trainwire._net.report import Finding, Firewall, Fix, Host, Link, Outcome, Report, endpoint, family_of, parse_ip
from trainwire._net.settings import OUTSIDE_VARIABLE, PORTS_VARIABLE

OUTCOME_WORDS = {
    Outcome.OK: "ok",
    Outcome.ABANDONED: "no answer",
    Outcome.DROPPED: "no answer",
    Outcome.REFUSED: "refused",
    Outcome.NO_ROUTE: "no route",
    Outcome.OWN_ADDRESS: "own address",
    Outcome.WRONG_HOST: "wrong host",
    Outcome.LARGE_PACKETS_LOST: "large lost",
}
_ETHERNET_MTU = 1500
_SAFE_MTU = 1280
Explanation = tuple[str, list[Fix]]
_MAX_SHOWN = 4
_WAYS_AROUND_NAT = (
    Fix("Or, in containers: use the host's network (docker run --network host)."),
    Fix("Or, in a cloud: put the hosts in one private network, and let them reach each other in it."),
    Fix("Or, across sites: join the hosts in a VPN such as WireGuard. trainwire will find its addresses."),
)
_TAILORED_UP_TO = 4


def observation(link: Link, names: Names) -> str:
    result = OUTCOME_WORDS[link.outcome]
    if link.outcome is Outcome.OWN_ADDRESS:
        result = f"not dialled, as {names[link.source]} holds that address too"
    elif link.outcome is Outcome.WRONG_HOST:
        result = f"{'something else' if link.answered_by is None else names[link.answered_by]} answered"
    elif link.outcome is Outcome.LARGE_PACKETS_LOST:
        result = "small packets pass, a full-size one does not"
    if link.open_port is not None:
        result += f", though port {link.open_port} gets through"
    via = f" ({link.source_ip} on {link.interface})" if link.interface else ""
    where = endpoint(link.via or link.ip, link.port) + (f" (for {link.ip})" if link.via else "")
    return f"{names[link.source]}{via} -> {names[link.target]} at {where}: {result}"


class FaultCauses:
    def __init__(self, report: Report, picks: Sequence[Option]) -> None:
        self._report = report
        self._picks = picks
        self._names = Names(report.hosts)

    def explain(self, kind: str, failed: Sequence[Link]) -> Explanation:
        return {
            codes.PEERS_UNREACHABLE: self._dropped,
            codes.CONNECTION_REFUSED: self._refused,
            codes.PORTS_BLOCKED: self._ports_blocked,
            codes.NO_ROUTE: self._no_route,
            codes.BEHIND_NAT: lambda failed: explain_nat(self._report, self._picks, failed),
            codes.LARGE_PACKETS_LOST: self._large_packets_lost,
            codes.WRONG_HOST: self._wrong_host,
        }[kind](failed)

    def _dropped(self, failed: Sequence[Link]) -> Explanation:
        cause = "Packets are dropped, not refused: a firewall or security group is the likely reason."
        involved = {end for link in failed for end in (link.source, link.target)}
        targets = {(link.target, link.ip) for link in failed}
        reached = Counter(link.source for link in self._report.links if link.ok and (link.target, link.ip) in targets)
        if healthy := {source for source, number in reached.items() if number == len(targets)} - involved:
            cause += f" It lets through {self._names.of(healthy)}, but every host must reach every other."
        return cause, firewall_fixes(self._report, self._picks, failed)

    def _refused(self, failed: Sequence[Link]) -> Explanation:
        cause = (
            "The connection is refused although the host was listening: a firewall rejects it, "
            "or another machine holds that address."
        )
        return cause, firewall_fixes(self._report, self._picks, failed)

    def _ports_blocked(self, failed: Sequence[Link]) -> Explanation:
        host = self._report.hosts[failed[0].target]
        cause, fixes = "A firewall lets only some ports through. ", firewall_fixes(self._report, self._picks, failed)
        if host.job_ports:
            return f"{cause}The job listens on {span_of(host.job_ports)}.", fixes
        if host.settings.ports:
            return f"{cause}The range that you gave, {span_of(host.port_range)}, is not open from end to end.", fixes
        cause += f"Opening the master port is not enough: workers listen on random ports in {span_of(host.port_range)}."
        return cause, [suggest_range("If a range of ports is open"), Fix("Or open the kernel's range:"), *fixes]

    def _no_route(self, failed: Sequence[Link]) -> Explanation:
        link = failed[0]
        source, target = self._names[link.source], self._names[link.target]
        subnet = self._picks[link.target].address.subnet
        route = Fix(f"sudo ip route add {link.ip} via ROUTER", (link.source,))
        placeholder = Fix(
            "ROUTER is the gateway between the two networks. Without one, move the hosts onto one network."
        )
        if link.interface and not link.routed:
            if (
                count_holders(self._report.hosts)[link.source_ip] > 1
                or link.source_ip != self._picks[link.source].address.ip
            ):
                cause = (
                    f"{link.interface} on {source} overlaps {subnet}, so it swallows the packets meant for {target}."
                )
                return cause, [route, placeholder, Fix(f"Or give {link.interface} on {source} another subnet.")]
            cause = f"Nobody answers for {link.ip} on {source}'s link: the hosts share a subnet, but not a wire."
            return cause, [Fix(f"Check the cable, the switch port and the VLAN of {source} and {target}.")]
        who = f"A router beyond {source}" if link.source_ip else source
        return f"{who} has no route to {subnet}, or forbids it.", [route, placeholder]

    def _large_packets_lost(self, failed: Sequence[Link]) -> Explanation:
        ends = {end: self._picks[end].address for link in failed for end in (link.source, link.target)}
        mtus = sorted({address.mtu for address in ends.values()})
        lower = mtus[0] if len(mtus) > 1 else _ETHERNET_MTU if mtus[0] > _ETHERNET_MTU else _SAFE_MTU
        where = defaultdict(list)
        for host, address in sorted(ends.items()):
            if address.mtu > lower:
                where[address.interface].append(host)
        cause = (
            f"The interfaces send packets of up to {mtus[-1]} bytes, and a switch or tunnel on the way silently drops "
            "them. Connections would open, and then hang at the first large tensor."
        )
        fixes = [Fix(f"sudo ip link set dev {shlex.quote(name)} mtu {lower}", tuple(on)) for name, on in where.items()]
        return cause, [*fixes, Fix(f"Or let the path carry an MTU of {mtus[-1]}.")]

    def _wrong_host(self, failed: Sequence[Link]) -> Explanation:
        link = failed[0]
        holders = [index for index, host in enumerate(self._report.hosts) if host.address(link.ip)]
        if len(holders) > 1:
            cause = f"{self._names.of(holders)} each hold {link.ip}, as clones and containers on default bridges do."
            return cause, [Fix("Give each host an address of its own. In containers: docker run --network host.")]
        cause = f"{link.ip} does not lead to {self._names[link.target]}: a proxy, a NAT rule or a duplicate takes it."
        return cause, [
            Fix(f"Find who takes {link.ip} as seen from {self._names[link.source]}, and exempt the job's hosts.")
        ]


# Findings about a range of ports, and about the NAT that one can cross.


def suggest_range(condition: str) -> Fix:
    return Fix(f"{condition}, name it on every host, as in {PORTS_VARIABLE}=20000-20999. The job then stays inside it.")


def explain_nat(report: Report, picks: Sequence[Option], failed: Sequence[Link]) -> Explanation:
    names, sighted = Names(report.hosts), sighted_addresses(report)
    outside = {
        link.target: link.via or sighted[link.target][0] for link in failed if link.via or link.target in sighted
    }
    seen = [f"{names[i]} holds {picks[i].address.ip} but is known as {ip}" for i, ip in sorted(outside.items())]
    if not (tried := sorted({link.target for link in failed if link.via})):
        cause = (
            f"NAT: {listing(seen)}. Workers give their peers the address that a host holds, "
            "on random ports, so a forwarded master port is not enough."
        )
        lacking = [index for index, host in enumerate(report.hosts) if not host.settings.ports]
        cause += f" No range of ports is set on {names.of(lacking)}." if 0 < len(lacking) < len(picks) else ""
        return cause, [suggest_range("If a range of ports is forwarded to each host"), *_WAYS_AROUND_NAT]

    def forward(index: int) -> Fix:
        span = span_of(report.hosts[index].job_ports or report.hosts[index].port_range)
        return Fix(f"Forward TCP {span} from {outside[index]} to the same ports on {picks[index].address.ip}.")

    return f"NAT: {listing(seen)}. The job's ports are not forwarded from there, or a firewall stops them.", [
        *map(forward, tried[:_MAX_SHOWN]),
        Fix(f"If another address leads to a host, set {OUTSIDE_VARIABLE} to it there."),
        Fix("Hosts behind one outside address each need a range of their own."),
        *_WAYS_AROUND_NAT,
    ]


def library_missing(hosts: Sequence[Host]) -> Finding:
    lacking = tuple(index for index, host in enumerate(hosts) if host.lacks_library)
    return Finding(
        code=codes.LIBRARY_MISSING,
        headline=f"a range of ports needs trainwire's C library, which is missing on {Names(hosts).of(lacking)}",
        cause="trainwire was built without a working C compiler, or not on Linux.",
        fixes=(
            Fix(
                "Install a compiler (on Debian: apt-get install gcc libc6-dev), then trainwire again (--no-cache-dir)."
            ),
            Fix(f"Or do without {PORTS_VARIABLE}."),
        ),
        hosts=lacking,
    )


def no_free_port(host: Host) -> Finding:
    return Finding(
        code=codes.PORTS_EXHAUSTED,
        headline=f"no port in {span_of(host.port_range)} is free on {host.name}",
        cause="Other jobs or programs listen on them.",
        fixes=(Fix(f"Widen {PORTS_VARIABLE}, or stop what holds the ports (ss -ltnp names it)."),),
    )


def too_few_to_share(report: Report) -> Finding | None:
    if not any(link.via for link in report.links) or not (choice := choose(report)):
        return None
    if all(share is None or share[0] <= share[1] for share in port_shares(report, choice.picks)):
        return None
    alike = lookalikes(choice.picks)
    return Finding(
        code=codes.PORTS_EXHAUSTED,
        headline=f"the range of ports is too small to split among {Names(report.hosts).of(alike)}",
        cause="They hold the same private address, so only their ports can tell them apart.",
        fixes=(Fix(f"Widen {PORTS_VARIABLE}, or give each host a private address of its own."),),
        hosts=tuple(sorted(alike)),
    )


# The commands that let the job's hosts, and nobody else, reach the ports that the job needs.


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
