"""The pure choice of one address per host.

A caller's kernel picks its own source address, so whether a host's address works does not depend on
what the other hosts chose. Only the address family ties the hosts together.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from trainwire._net.reach import CEILING_MBIT, Need, Option, Reach, need_as_configured, needs_of
from trainwire._net.report import Address, Backend, IPNetwork, Report, Tunnels, parse_ip

FAMILIES = (4, 6)
NEAR_TIE = 0.75
_LOOPBACK_MTU = 65536
T = TypeVar("T")
# The search is exponential at worst. Real one-way firewalls need a handful of steps.
_MAX_STEPS = 200_000
LIKE_SPEED = 0.94
MAX_NETWORKS = 4
_RTT_SLACK_MS = 1.0
_TUNNEL_HEADER_BYTES = 256
Picks = tuple[Option, ...]  # by host


@dataclass(frozen=True)
class Mesh:
    backend: Backend
    picks: tuple[Option, ...]  # by host
    working: tuple[tuple[Option, ...], ...]  # by host: all that were in the running
    further: tuple[tuple[Option, ...], ...] = ()  # picks on other networks, which are used beside these
    takes_all: frozenset[int] = frozenset()  # as in `Need`
    is_public_for_speed: bool = False  # a mesh with fewer public addresses works too, but is slower
    is_as_configured: bool = False  # the user's own setting leads NCCL to these picks

    @property
    def networks(self) -> tuple[tuple[Option, ...], ...]:
        return (self.picks, *self.further)

    @property
    def one_way(self) -> bool:
        return any(pick.blocked for pick in self.picks)

    def in_use(self, host: int) -> list[Option]:
        """What the host's framework is given, the chosen address first. All that is printed comes from here."""
        if host in self.takes_all:
            return [self.picks[host], *(option for option in self.working[host] if option is not self.picks[host])]
        return [picks[host] for picks in self.networks]


@dataclass(frozen=True)
class Choice:
    meshes: tuple[Mesh, ...]

    @property
    def one_way(self) -> bool:
        """Some pair connects in one direction only, so the job may or may not start."""
        return any(mesh.one_way for mesh in self.meshes)

    @property
    def store(self) -> Option:
        """Where all ranks can meet: the first host that every other reaches."""
        return next(pick for pick in self.meshes[0].picks if not pick.blocked)

    @property
    def picks(self) -> list[Option]:
        """Every address that trainwire chose, on every network."""
        return [pick for mesh in self.meshes for picks in mesh.networks for pick in picks]

    def ips_of(self, host: int) -> tuple[str, ...]:
        """Every address on which the host may listen."""
        return tuple(dict.fromkeys(option.address.ip for mesh in self.meshes for option in mesh.in_use(host)))

    def on_one_network(self) -> Choice:
        return Choice(tuple(replace(mesh, further=()) for mesh in self.meshes))


def choose(report: Report) -> Choice | None:
    if report.aborted:
        return None
    if report.tunnels:
        return _through(report.tunnels, report.backend)
    reach = Reach(report)
    needs = needs_of(report.hosts, report.backend)
    meshes = [choose_mesh(reach, need) for need in needs]
    configured = need_as_configured(report.hosts, needs[-1]) if report.backend == "nccl" else None
    if configured and (mesh := choose_mesh(reach, configured)):
        meshes[-1] = replace(mesh, is_as_configured=True)
    found = tuple(mesh for mesh in meshes if mesh)
    return Choice(found) if len(found) == len(meshes) else None


def _through(tunnels: Tunnels, backend: Backend) -> Choice:
    def option(host: int, ip: str) -> Option:
        links = tuple(link for link in tunnels.links if link.target == host)
        return Option(host, Address(ip, 8, "lo", _LOOPBACK_MTU), links, frozenset(), exposed=False)

    picks = tuple(option(host, ip) for host, ip in enumerate(tunnels.ips))
    return Choice((Mesh(backend, picks, tuple((pick,) for pick in picks)),))


def choose_mesh(reach: Reach, need: Need) -> Mesh | None:
    if finalists := finalists_by_family(reach, need):
        safest = _best_mesh(reach, need, finalists)
        return faster_public_mesh(reach, need, safest, with_routed=False) or safest
    if need.backend == "gloo":  # of each pair only one side dials
        for family in FAMILIES:
            if picks := choose_one_way(reach.options(need, family)):
                return Mesh(need.backend, picks, tuple((pick,) for pick in picks))
    return None


def faster_public_mesh(reach: Reach, need: Need, mesh: Mesh, with_routed: bool) -> Mesh | None:
    """A mesh that more public addresses make clearly faster than `mesh`, if there is one."""
    if mesh.one_way or not (contenders := with_public_contenders(reach, need, with_routed)):
        return None
    rival = replace(_best_mesh(reach, need, contenders), is_public_for_speed=True)
    public = [pick for pick, own in zip(rival.picks, mesh.picks, strict=True) if pick.exposed and pick != own]
    if not public or math.inf in map(reach.mbit, public):
        return None
    ours, theirs = (min(slowest_mbit(reach, each), CEILING_MBIT) for each in (mesh, rival))
    if ours >= NEAR_TIE * CEILING_MBIT:  # too fast to time, so only the cards can tell
        return rival if 0 < slowest_card_mbit(mesh) < slowest_card_mbit(rival) else None
    return rival if ours < NEAR_TIE * theirs else None


def slowest_mbit(reach: Reach, mesh: Mesh) -> float:
    return min(map(reach.mbit, mesh.picks))


def slowest_card_mbit(mesh: Mesh) -> int:
    return min(pick.address.advertised_mbit for pick in mesh.picks)


def with_public_contenders(reach: Reach, need: Need, with_routed: bool) -> list[list[list[Option]]]:
    """The finalists, and public addresses on other interfaces than the private ones. Empty if there are none."""
    if not any(address.is_public for allowed in need.allowed for address in allowed):
        return []
    finalists = [option for working in finalists_by_family(reach, need) for options in working for option in options]
    if any(option.address.is_loopback for option in finalists):
        return []
    admitted = {(option.host, option.address) for option in finalists}
    private = {(option.host, option.address.interface) for option in finalists if not option.exposed}

    def contends(option: Option) -> bool:
        if not option.exposed or (option.host, option.address) in admitted:
            return True
        is_near_enough = option.is_on_subnet or (with_routed and not option.is_translated)
        return is_near_enough and (option.host, option.address.interface) not in private

    families = [
        [[option for option in options if not option.blocked and contends(option)] for options in by_host]
        for by_host in (reach.options(need, family) for family in FAMILIES)
    ]
    complete = [working for working in families if all(working)]
    return complete if sum(len(options) for working in complete for options in working) > len(finalists) else []


def finalists_by_family(reach: Reach, need: Need) -> list[list[list[Option]]]:
    """For each family that can carry the job, each host's options between which only speed decides."""
    families = [[_safest(options) for options in reach.options(need, family)] for family in FAMILIES]
    complete = [working for working in families if all(working)]
    exposure = [sum(_exposure(options[0]) for options in working) for working in complete]
    return [working for working, total in zip(complete, exposure, strict=True) if total == min(exposure)]


def _safest(options: Sequence[Option]) -> list[Option]:
    sound = [option for option in options if not option.blocked]
    least = min(map(_exposure, sound), default=0)
    return [option for option in sound if _exposure(option) == least]


def _exposure(option: Option) -> int:
    return 2 if option.exposed else 0 if option.address.is_loopback else 1


def _best_mesh(reach: Reach, need: Need, by_family: list[list[list[Option]]]) -> Mesh:
    meshes = [_fastest_mesh(reach, need, working) for working in by_family]
    return _near_fastest(meshes, lambda mesh: slowest_mbit(reach, mesh))[0]


def _fastest_mesh(reach: Reach, need: Need, working: list[list[Option]]) -> Mesh:
    members = Counter(subnet for options in working for subnet in {option.address.subnet for option in options})
    picks = [min(_near_fastest(options, reach.mbit), key=lambda tied: _tie_break(tied, members)) for options in working]
    ranked = [sorted(options, key=lambda option: _tie_break(option, members)) for options in working]
    further = further_networks(reach, tuple(picks), ranked) if need.may_spread else ()
    return Mesh(need.backend, tuple(picks), tuple(map(tuple, working)), further, need.takes_all)


def _near_fastest(items: Sequence[T], mbit: Callable[[T], float]) -> list[T]:
    speeds = [min(mbit(item), CEILING_MBIT) for item in items] if len(items) > 1 else [math.inf]
    return [item for item, speed in zip(items, speeds, strict=True) if speed >= NEAR_TIE * max(speeds)]


def _tie_break(option: Option, members: Counter[IPNetwork]) -> tuple[int, ...]:
    # Nothing here is measured, so near ties fall the same way on every run.
    address = option.address
    return (
        -address.advertised_mbit,
        option.exposed,
        -address.mtu,
        -members[address.subnet],
        parse_ip(address.ip).is_link_local,
        address.secondary,
        int(parse_ip(address.ip)),
    )


def choose_one_way(options_by_host: Sequence[Sequence[Option]]) -> tuple[Option, ...] | None:
    """The last resort: addresses on which every pair connects in at least one direction."""
    if not all(options_by_host):
        return None
    in_use = {link.source_ip for options in options_by_host for option in options for link in option.links if link.ok}
    ranked = [_undominated(options, in_use) for options in options_by_host]
    if all(options[0].blocked for options in ranked):
        return None  # no host could hold the store

    picks: list[Option] = []
    untried = [iter(ranked[0])]
    for _ in range(_MAX_STEPS):
        option = next(untried[-1], None)
        if option is None:
            if not picks:
                return None
            untried.pop()
            picks.pop()
        elif not any(peer < option.host and option.host in picks[peer].blocked for peer in option.blocked):
            picks.append(option)
            if len(picks) == len(ranked):
                return tuple(picks)
            untried.append(iter(ranked[len(picks)]))
    return None


def _undominated(options: Sequence[Option], in_use: set[str]) -> list[Option]:
    kept: list[Option] = []
    for option in sorted(options, key=lambda o: (len(o.blocked), o.exposed, o.address.ip not in in_use)):
        if not any(better.blocked <= option.blocked for better in kept):
            kept.append(option)
    return kept


# Further networks, which a job uses beside the chosen one. Gloo hands its collectives to its devices in turn, and never
# splits one. So a slower link would hold the job back.


def further_networks(reach: Reach, first: Picks, ranked: Sequence[Sequence[Option]]) -> tuple[Picks, ...]:
    """`ranked`: each host's working options, the preferred first."""
    alike = [
        [option for option in options if _keeps_pace(reach, option, pick)]
        for pick, options in zip(first, ranked, strict=True)
    ]
    networks = [first]
    while len(networks) < MAX_NETWORKS:
        unused = [
            [option for option in options if all(_is_apart(option, picks[host]) for picks in networks)]
            for host, options in enumerate(alike)
        ]
        if not all(unused):
            break
        networks.append(tuple(options[0] for options in unused))
    return tuple(networks[1:])


def _keeps_pace(reach: Reach, option: Option, pick: Option) -> bool:
    address, chosen, mbit = option.address, pick.address, reach.mbit(pick)
    if option is pick or (option.exposed and not pick.exposed) or not 0 < mbit < float("inf"):
        return False
    return (
        reach.mbit(option) >= LIKE_SPEED * min(mbit, CEILING_MBIT)
        # A busy CPU times fast links alike, so the cards must agree; past the ceiling only they can tell.
        and address.advertised_mbit >= chosen.advertised_mbit
        and (mbit < CEILING_MBIT or chosen.advertised_mbit > 0)
        and reach.round_trip_ms(option) <= 2 * reach.round_trip_ms(pick) + _RTT_SLACK_MS
        # An MTU just below the other's is a tunnel's, which runs over the same wire.
        and not 0 < chosen.mtu - address.mtu < _TUNNEL_HEADER_BYTES
    )


def _is_apart(option: Option, other: Option) -> bool:
    """Whether they differ in the interface at both ends. Two cards on one subnet usually leave by the same."""
    ways_out = {(link.source, link.interface) for link in other.links}
    return (
        option.address.interface != other.address.interface
        and not (option.is_translated or other.is_translated)
        and not any((link.source, link.interface) in ways_out for link in option.links)
    )
