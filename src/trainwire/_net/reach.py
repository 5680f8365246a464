"""A report's links, arranged by the address that they lead to."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import dataclass

from trainwire._net.candidates import Need, is_exposed
from trainwire._net.report import Address, Link, Report, parse_ip

# Past this speed a short stream from Python times the CPU, not the link.
CEILING_MBIT = 8000.0

End = tuple[int, str]
Path = tuple[End, End]


@dataclass(frozen=True)
class Option:
    """An address that a host could give its peers, and how they fared with it."""

    host: int
    address: Address
    links: tuple[Link, ...]
    blocked: frozenset[int]  # the peers that cannot dial it
    exposed: bool

    @property
    def is_translated(self) -> bool:
        """Whether some peer reaches it through NAT."""
        return any(link.via for link in self.links)

    @property
    def is_on_subnet(self) -> bool:
        """Whether every peer reaches it with no router between them."""
        return not any(link.routed or link.via for link in self.links)


class Reach:
    def __init__(self, report: Report) -> None:
        self._hosts = report.hosts
        self._interfaces = [{address.ip: address.interface for address in host.addresses} for host in report.hosts]
        self._inbound: dict[tuple[int, str], list[Link]] = defaultdict(list)
        self._path_mbit: dict[Path, float] = {}
        self._end_mbit: dict[End, float] = {}
        self._links = report.links
        for link in report.links:
            self._inbound[link.target, link.ip].append(link)
            if link.mbit is not None:
                path = self.path(link)
                self._path_mbit[path] = max(link.mbit, self._path_mbit.get(path, 0.0))
                for end in path:
                    self._end_mbit[end] = max(link.mbit, self._end_mbit.get(end, 0.0))

    def options(self, need: Need, family: int) -> list[list[Option]]:
        """By host. An address that nobody dialled could not be listened on, so it is no option."""
        return [
            [
                self._option(index, address)
                for address in allowed
                if address.family == family and (len(self._hosts) == 1 or (index, address.ip) in self._inbound)
            ]
            for index, allowed in enumerate(need.allowed)
        ]

    def path(self, link: Link) -> Path:
        """Links with one path cross the same wires, so one measurement of speed serves them all."""
        if link.routed:
            near, far = (link.source, link.source_ip), (link.target, link.ip)
        else:
            near, far = (link.source, link.interface), (link.target, self._interfaces[link.target][link.ip])
        return (near, far) if near < far else (far, near)

    def mbit(self, option: Option) -> float:
        """The speed of the slowest working link to the option; infinite where nothing is known."""
        if not self._path_mbit:
            return math.inf
        return min((self._link_mbit(link) for link in option.links if link.ok), default=math.inf)

    def round_trip_ms(self, option: Option) -> float:
        """The shortest seen on a path to the option, from either end: load only ever lengthens one."""
        return min((self._path_rtt_ms[self.path(link)] for link in option.links if link.ok), default=0.0)

    @functools.cached_property
    def _path_rtt_ms(self) -> dict[Path, float]:
        shortest: dict[Path, float] = {}
        for link in self._links:
            if link.ok:
                path = self.path(link)
                shortest[path] = min(link.rtt_ms or 0.0, shortest.get(path, math.inf))
        return shortest

    def _link_mbit(self, link: Link) -> float:
        near, far = path = self.path(link)
        if path in self._path_mbit:
            return self._path_mbit[path]
        # A pair that was not timed is no faster than the best that either end has shown.
        return min(self._end_mbit.get(near, math.inf), self._end_mbit.get(far, math.inf))

    def _option(self, host: int, address: Address) -> Option:
        links = tuple(self._inbound.get((host, address.ip), ()))
        blocked = frozenset(link.source for link in links if not link.ok)
        owner = self._hosts[host]
        unasked = {link.via for link in links if link.via} - set(owner.settings.outside)
        exposed = is_exposed(owner, address) or any(parse_ip(via).is_global for via in unasked)
        return Option(host, address, links, blocked, exposed)
