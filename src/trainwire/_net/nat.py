"""Hosts behind NAT: which outside addresses to try, and how a job then reaches its peers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from trainwire._net.messages import Dial, Listening
from trainwire._net.reach import Option
from trainwire._net.report import Link, Outcome, PortRange, Report, family_of, parse_ip
from trainwire._net.settings import MAX_OUTSIDE_ADDRESSES


def sighted_addresses(report: Report) -> dict[int, list[str]]:
    """By host: the addresses by which others know it, and which it does not hold."""
    sightings = [(index, ip) for index, host in enumerate(report.hosts) for ip in (host.known_as, *host.also_known_as)]
    sightings += [(link.source, link.seen_as) for link in report.links if link.seen_as]
    found = defaultdict(list)
    for index, ip in dict.fromkeys(sightings):
        if ip and not report.hosts[index].address(ip) and not parse_ip(ip).is_loopback:
            found[index].append(ip)
    return dict(found)


def plan_detours(report: Report, listening: Sequence[Listening]) -> dict[int, list[Dial]]:
    """By source: each failed link again, by way of its target's outside addresses. Both ends need a range."""
    sighted, hosts = sighted_addresses(report), report.hosts
    dials: dict[int, list[Dial]] = defaultdict(list)
    for link in report.links:
        source, target = hosts[link.source], hosts[link.target]
        if not link.ok and source.settings.ports and target.settings.ports:
            outside = target.settings.outside or sighted.get(link.target, [])[:MAX_OUTSIDE_ADDRESSES]
            dials[link.source] += [
                Dial(link.target, link.ip, listening[link.target].ports, via=via)
                for via in outside
                if family_of(via) == family_of(link.ip)
            ]
    return {source: planned for source, planned in dials.items() if planned}


def telling_detours(report: Report, tried: Sequence[Link]) -> list[Link]:
    """Those that should stand in place of the direct link, the best last."""
    direct = {(link.source, link.target, link.ip): link for link in report.links}

    def tells_more(detour: Link) -> bool:
        link = direct.get((detour.source, detour.target, detour.ip))
        if link is None or link.ok:
            return False
        # Cloud hosts have an outside address too, beside a private network whose fault is the one to mend.
        return detour.ok or (detour.outcome is not Outcome.ABANDONED and not link.reaches_neighbour)

    return sorted(filter(tells_more, tried), key=lambda link: (link.ok, link.outcome is not Outcome.WRONG_HOST))


def outside_address(pick: Option, caller: int) -> str:
    """What `caller` must dial in place of the pick; empty where the pick itself will do."""
    if caller == pick.host:
        return ""
    own = [link.via for link in pick.links if link.source == caller]
    # A pair that a large cluster's sample left out goes the way that most do.
    return own[0] if own else Counter(link.via for link in pick.links).most_common(1)[0][0]


def lookalikes(picks: Sequence[Option]) -> set[int]:
    """The hosts that hold the same private address as another, as containers on default bridges do."""
    translated = {pick.address.ip for pick in picks if pick.is_translated}
    holders = defaultdict(set)
    for pick in picks:
        holders[pick.address.ip].add(pick.host)
    return {host for ip in translated if len(holders[ip]) > 1 for host in holders[ip]}


def port_shares(report: Report, picks: Sequence[Option]) -> list[PortRange | None]:
    """By host. Lookalikes split their range, so that an address and a port name one host. A share may be empty."""
    shares = [host.settings.ports for host in report.hosts]
    wanted = sorted((ports, host) for host in lookalikes(picks) if (ports := shares[host]))
    uses = Counter(ports for ports, _ in wanted)
    taken = 0
    for (low, high), host in wanted:
        rivals = sum(number for other, number in uses.items() if other[0] <= high and low <= other[1])
        first = max(low, taken + 1)
        taken = min(high, first + (high - low + 1) // rivals - 1)
        shares[host] = (first, taken)
    return shares
