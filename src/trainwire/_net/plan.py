"""Probes planned as data: who dials what, and which links are timed."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from trainwire._net.choose import LIKE_SPEED, NEAR_TIE, finalists_by_family, with_public_contenders
from trainwire._net.messages import Dial, Listen, Listening
from trainwire._net.reach import CEILING_MBIT, Path, Reach, needs_of, shares_stack
from trainwire._net.report import Backend, Host, Link, Outcome, Report

ALL_PAIRS_UP_TO = 128
SAMPLED_PEERS = 32
TIME_ALL_PAIRS_UP_TO = 6
_BOTH_PORTS_UP_TO = 8


def addresses_to_probe(hosts: Sequence[Host], backend: Backend) -> list[tuple[str, ...]]:
    needs = needs_of(hosts, backend)
    return [
        tuple(dict.fromkeys(address.ip for need in needs for address in need.allowed[index]))
        for index in range(len(hosts))
    ]


def plan_listening(report: Report, index: int, ips: tuple[str, ...], seed: int, beside_job: bool) -> Listen:
    """Before a job, the very ports that it will listen on are tried. Once it has started, they are left to it."""
    host = report.hosts[index]
    ends = _ends_of_range(host, report.backend, seed)
    if beside_job:
        return Listen(index, ips, ends, spared=(*host.job_ports, *host.known_ports))
    return Listen(index, ips, host.job_ports or ends)


def _ends_of_range(host: Host, backend: Backend, seed: int) -> tuple[int, ...]:
    """A port near each end of the range that the framework will listen in.

    All hosts try for the same numbers, so that a host which answers in another's place can say who it is.
    """
    low, high = host.port_range
    if backend != "nccl" and not host.settings.ports:
        high = (low + high) // 2  # Linux gives SO_REUSEADDR listeners the lower half
    inset = seed % max(1, (high - low) // 16)
    return tuple(dict.fromkeys((low + inset, high - inset)))


def peers_of(source: int, count: int) -> list[int]:
    """Everyone; or, on a large cluster, the first host and a sample in which every dial is returned."""
    if count <= ALL_PAIRS_UP_TO or source == 0:
        return [(source + offset) % count for offset in range(1, count)]
    stride = count // SAMPLED_PEERS
    offsets = [1, 2, *(stride * step + step % 3 for step in range(1, SAMPLED_PEERS // 2 - 1))]
    sample = [(source + sign * offset) % count for offset in offsets for sign in (1, -1)]
    return [peer for peer in dict.fromkeys([*sample, 0]) if peer != source]


def plan_dials(hosts: Sequence[Host], listening: Sequence[Listening]) -> tuple[list[list[Dial]], list[Link]]:
    """Each host's dials, and the links that are known to fail without dialling."""
    dials: list[list[Dial]] = [[] for _ in hosts]
    hopeless: list[Link] = []
    for source, host in enumerate(hosts):
        own = {address.ip for address in host.addresses}
        for position, target in enumerate(peers_of(source, len(hosts))):
            ports = listening[target].ports
            if position and len(hosts) > _BOTH_PORTS_UP_TO:
                ports = ports[:1]
            for ip in listening[target].ips:
                if ip in own and not shares_stack(host, hosts[target]):
                    hopeless.append(Link(source, target, ip, ports[0], Outcome.OWN_ADDRESS))
                else:
                    dials[source].append(Dial(target, ip, ports))
    return dials, hopeless


def contested_links(report: Report) -> list[Link]:
    """One link for each path whose speed could change the choice, or what is said about it."""
    reach, count = Reach(report), len(report.hosts)
    contested: dict[Path, Link] = {}
    for need in needs_of(report.hosts, report.backend):
        by_family = with_public_contenders(reach, need, with_routed=True) or finalists_by_family(reach, need)
        rivals = [list(itertools.chain(*options)) for options in zip(*by_family, strict=True)]
        if any(len({frozenset(map(reach.path, option.links)) for option in options}) > 1 for options in rivals):
            for link in (link for options in rivals for option in options for link in option.links):
                if count <= TIME_ALL_PAIRS_UP_TO or (link.target - link.source) % count in (1, 2):
                    contested.setdefault(reach.path(link), link)
    return list(contested.values())


def doubtful_links(timed: Sequence[Link], share: float) -> list[Link]:
    """Links whose place may be owed to a busy CPU.

    Those that lost to the best of their pair with over `share` of its speed, and a best that won only a near tie.
    """
    best: dict[frozenset[int], float] = defaultdict(float)
    for link in timed:
        best[_pair(link)] = max(best[_pair(link)], min(link.mbit or 0.0, CEILING_MBIT))

    def lost_with_over(part: float, link: Link) -> bool:
        return best[_pair(link)] * part < (link.mbit or 0.0) < best[_pair(link)] * LIKE_SPEED

    tied = {_pair(link) for link in timed if lost_with_over(NEAR_TIE, link)}
    return [
        link
        for link in timed
        if (not link.mbit and share < NEAR_TIE) or lost_with_over(share, link) or _pair(link) in tied
    ]


def in_rounds(links: Sequence[Link]) -> list[list[Link]]:
    """Groups in which no host appears twice, so that streams do not compete for an interface."""
    rounds: list[list[Link]] = []
    busy: dict[int, set[int]] = defaultdict(set)
    for link in links:
        taken = busy[link.source] | busy[link.target]
        index = next(index for index in itertools.count() if index not in taken)
        if index == len(rounds):
            rounds.append([])
        rounds[index].append(link)
        busy[link.source].add(index)
        busy[link.target].add(index)
    return rounds


def _pair(link: Link) -> frozenset[int]:
    return frozenset((link.source, link.target))
