"""Finds the choice that came nearest to working, and the kind of fault on each of its broken pairs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trainwire._net.candidates import Need
from trainwire._net.choose import FAMILIES
from trainwire._net.explain import codes
from trainwire._net.nat import sighted_addresses
from trainwire._net.reach import Option, Reach
from trainwire._net.report import Link, Outcome, Report

# One fault looks different from its two ends. The earlier kind is the more telling.
KINDS = (
    codes.BEHIND_NAT,
    codes.WRONG_HOST,
    codes.LARGE_PACKETS_LOST,
    codes.PORTS_BLOCKED,
    codes.NO_ROUTE,
    codes.CONNECTION_REFUSED,
    codes.PEERS_UNREACHABLE,
)
_KIND_OF_OUTCOME = {
    Outcome.OWN_ADDRESS: codes.WRONG_HOST,
    Outcome.WRONG_HOST: codes.WRONG_HOST,
    Outcome.LARGE_PACKETS_LOST: codes.LARGE_PACKETS_LOST,
    Outcome.NO_ROUTE: codes.NO_ROUTE,
    Outcome.REFUSED: codes.CONNECTION_REFUSED,
}


@dataclass(frozen=True)
class BrokenPair:
    hosts: frozenset[int]
    failed: tuple[Link, ...]
    kind: str
    one_way: bool


def nearest_miss(report: Report, reach: Reach, need: Need) -> tuple[Option, ...] | None:
    """None where the hosts have no address family in common."""

    def distance(option: Option) -> tuple[int, ...]:
        outcomes = [link.outcome for link in option.links]
        return (
            len(option.blocked),
            outcomes.count(Outcome.OWN_ADDRESS),
            option.address.ip != report.hosts[option.host].known_as,
            outcomes.count(Outcome.NO_ROUTE),
            option.exposed,
        )

    attempts = [
        tuple(min(options, key=distance) for options in by_host)
        for by_host in (reach.options(need, family) for family in FAMILIES)
        if all(by_host)
    ]
    return min(
        attempts, key=lambda picks: [sum(part) for part in zip(*map(distance, picks), strict=True)], default=None
    )


def broken_pairs(report: Report, picks: Sequence[Option]) -> list[BrokenPair]:
    translated = sighted_addresses(report)
    links_by_pair: dict[frozenset[int], list[Link]] = defaultdict(list)
    for link in (link for pick in picks for link in pick.links):
        links_by_pair[frozenset((link.source, link.target))].append(link)
    pairs = []
    for hosts, links in links_by_pair.items():
        kinds = {link: _kind(link, link.target in translated) for link in links if not link.ok}
        if failed := tuple(sorted(kinds, key=lambda link: (KINDS.index(kinds[link]), link.source))):
            pairs.append(BrokenPair(hosts, failed, kinds[failed[0]], one_way=len(failed) < len(links)))
    return sorted(pairs, key=lambda pair: sorted(pair.hosts))


def cut_off_hosts(picks: Sequence[Option], pairs: Sequence[BrokenPair]) -> set[int]:
    """Hosts that connect with no other, provided that most hosts are not like them."""
    dead = {pair.hosts for pair in pairs if not pair.one_way}
    connected = {
        end
        for pick in picks
        for link in pick.links
        if frozenset((link.source, link.target)) not in dead
        for end in (link.source, link.target)
    }
    isolated = set(range(len(picks))) - connected
    return isolated if len(isolated) < len(connected) else set()


def _kind(link: Link, target_is_translated: bool) -> str:
    if link.via and link.outcome is not Outcome.LARGE_PACKETS_LOST:
        return codes.BEHIND_NAT
    if link.open_port is not None:
        return codes.PORTS_BLOCKED
    # Cloud hosts have a translated address too, beside a private network on which they are neighbours.
    if target_is_translated and not link.via and not link.reaches_neighbour:
        return codes.BEHIND_NAT
    return _KIND_OF_OUTCOME.get(link.outcome, codes.PEERS_UNREACHABLE)
