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

from trainwire._net.candidates import Need, needs_of
from trainwire._net.one_way import choose_one_way
from trainwire._net.parallel import further_networks
from trainwire._net.reach import CEILING_MBIT, Option, Reach
from trainwire._net.report import Backend, IPNetwork, Report, parse_ip

FAMILIES = (4, 6)
NEAR_TIE = 0.75

T = TypeVar("T")


@dataclass(frozen=True)
class Mesh:
    backend: Backend
    picks: tuple[Option, ...]  # by host
    working: tuple[tuple[Option, ...], ...]  # by host: all that were in the running
    further: tuple[tuple[Option, ...], ...] = ()  # picks on other networks, which are used beside these

    @property
    def networks(self) -> tuple[tuple[Option, ...], ...]:
        return (self.picks, *self.further)

    @property
    def one_way(self) -> bool:
        return any(pick.blocked for pick in self.picks)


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
        """Every address on which the job will listen."""
        return [pick for mesh in self.meshes for picks in mesh.networks for pick in picks]

    def on_one_network(self) -> Choice:
        return Choice(tuple(replace(mesh, further=()) for mesh in self.meshes))


def choose(report: Report) -> Choice | None:
    if report.aborted:
        return None
    reach = Reach(report)
    meshes = [choose_mesh(reach, need) for need in needs_of(report.hosts, report.backend)]
    found = tuple(mesh for mesh in meshes if mesh)
    return Choice(found) if len(found) == len(meshes) else None


def choose_mesh(reach: Reach, need: Need) -> Mesh | None:
    if finalists := finalists_by_family(reach, need):
        meshes = [_fastest_mesh(reach, need, working) for working in finalists]
        return _near_fastest(meshes, lambda mesh: min(map(reach.mbit, mesh.picks)))[0]
    if need.backend == "gloo":  # of each pair only one side dials
        for family in FAMILIES:
            if picks := choose_one_way(reach.options(need, family)):
                return Mesh(need.backend, picks, tuple((pick,) for pick in picks))
    return None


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


def _fastest_mesh(reach: Reach, need: Need, working: list[list[Option]]) -> Mesh:
    members = Counter(subnet for options in working for subnet in {option.address.subnet for option in options})
    picks = [min(_near_fastest(options, reach.mbit), key=lambda tied: _tie_break(tied, members)) for options in working]
    ranked = [sorted(options, key=lambda option: _tie_break(option, members)) for options in working]
    further = further_networks(reach, tuple(picks), ranked) if need.may_spread else ()
    return Mesh(need.backend, tuple(picks), tuple(map(tuple, working)), further)


def _near_fastest(items: Sequence[T], mbit: Callable[[T], float]) -> list[T]:
    speeds = [min(mbit(item), CEILING_MBIT) for item in items] if len(items) > 1 else [math.inf]
    return [item for item, speed in zip(items, speeds, strict=True) if speed >= NEAR_TIE * max(speeds)]


def _tie_break(option: Option, members: Counter[IPNetwork]) -> tuple[int, ...]:
    # Nothing here is measured, so near ties fall the same way on every run.
    address = option.address
    return (
        -address.advertised_mbit,
        -address.mtu,
        -members[address.subnet],
        parse_ip(address.ip).is_link_local,
        address.secondary,
        int(parse_ip(address.ip)),
    )
