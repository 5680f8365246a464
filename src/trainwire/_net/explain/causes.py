"""For each kind of fault: what was observed, what is inferred, and what to do."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence

from trainwire._net.candidates import count_holders
from trainwire._net.explain import codes
from trainwire._net.explain.firewall import firewall_fixes, span_of
from trainwire._net.explain.ranges import explain_nat, suggest_range
from trainwire._net.explain.words import Names
from trainwire._net.reach import Option
from trainwire._net.report import Fix, Link, Outcome, Report, endpoint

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


class Causes:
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
