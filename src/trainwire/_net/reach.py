"""Which addresses a job may use, before anything is measured, and how the hosts then fared with each."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from trainwire._net.report import TAKES_ADDRESSES, Address, Backend, Host, Link, Report, parse_ip
from trainwire._net.settings import gloo_interfaces, lists_nccl_interfaces, matches_rules, nccl_allows

# Past this speed a short stream from Python times the CPU, not the link.
CEILING_MBIT = 8000.0

End = tuple[int, str]
Path = tuple[End, End]
MAX_CANDIDATES = 16


@dataclass(frozen=True)
class Need:
    """A mesh that the job will build: it needs one address on every host."""

    backend: Backend
    allowed: tuple[tuple[Address, ...], ...]  # by host
    may_spread: bool = False  # whether it may take further networks too
    takes_all: frozenset[int] = frozenset()  # hosts that use every address that works, since the user listed them


def needs_of(hosts: Sequence[Host], backend: Backend) -> list[Need]:
    """Gloo's meshes, one for each entry of GLOO_SOCKET_IFNAME; then NCCL's, on a GPU job. Or the only one."""
    plausible = plausible_addresses(hosts)

    def need(user: Backend, permits: Callable[[Host, Address], bool], may_spread: bool = False) -> Need:
        allowed = [
            [address for address in addresses if _ours_permit(host, address) and permits(host, address)]
            for host, addresses in zip(hosts, plausible, strict=True)
        ]
        return Need(user, tuple(tuple(addresses[:MAX_CANDIDATES]) for addresses in allowed), may_spread)

    def gloo_mesh(position: int) -> Need:
        def permits(host: Host, address: Address) -> bool:
            if names := gloo_interfaces(host.settings):
                return address.interface == names[position % len(names)].partition(":")[0]
            return backend != "nccl" or nccl_allows(host.settings, address)

        return need("gloo", permits, may_spread=not any(host.settings.gloo_ifname for host in hosts))

    if backend in TAKES_ADDRESSES:
        return [need(backend, lambda host, address: backend != "tcp4" or address.family == 4)]
    meshes = max(len(gloo_interfaces(host.settings)) for host in hosts) or 1
    needs = [gloo_mesh(position) for position in range(meshes)]
    if backend == "nccl":
        listing = frozenset(index for index, host in enumerate(hosts) if lists_nccl_interfaces(host.settings))
        needs.append(replace(need("nccl", _nccl_permits, may_spread=True), takes_all=listing))
    return needs


def _nccl_permits(host: Host, address: Address) -> bool:
    return not address.secondary and nccl_allows(host.settings, address)


def plausible_addresses(hosts: Sequence[Host]) -> list[list[Address]]:
    """Each host's addresses that a peer could conceivably dial, the most promising first."""
    one_stack = len(hosts) == 1 or all(shares_stack(hosts[0], host) for host in hosts)
    holders = count_holders(hosts)
    neighbours = Counter(subnet for host in hosts for subnet in {address.subnet for address in host.addresses})

    def plausible(address: Address) -> bool:
        if address.is_loopback:
            return one_stack
        # An IPv6 link-local address means nothing without the caller's own interface number.
        return not (address.family == 6 and parse_ip(address.ip).is_link_local)

    def promise(host: Host, address: Address) -> tuple[bool, bool, bool, int]:
        return (
            not address.is_loopback,
            holders[address.ip] > 1,
            address.ip != host.known_as,
            -neighbours[address.subnet],
        )

    unique = [{address.ip: address for address in reversed(host.addresses)} for host in hosts]
    return [
        sorted(filter(plausible, reversed(addresses.values())), key=lambda address: promise(host, address))
        for host, addresses in zip(hosts, unique, strict=True)
    ]


def count_holders(hosts: Sequence[Host]) -> Counter[str]:
    return Counter(ip for host in hosts for ip in {address.ip for address in host.addresses})


def shares_stack(one: Host, other: Host) -> bool:
    return bool(one.network_stack) and one.network_stack == other.network_stack


def is_exposed(host: Host, address: Address) -> bool:
    """Whether the address is public, and the user has not asked for it."""
    return address.is_public and not _is_asked_for(host, address)


def need_as_configured(hosts: Sequence[Host], need: Need) -> Need | None:
    """On a fabric, NCCL's interface carries only its start. There, a setting that works is better left as it is."""
    if not all((host.has_fabric or host.settings.names_plugin) and host.settings.nccl_ifname for host in hosts):
        return None
    allowed = []
    for host, permitted in zip(hosts, need.allowed, strict=True):
        # NCCL takes the first in the kernel's order, which has IPv4 ahead of IPv6.
        named = sorted((one for one in host.addresses if nccl_allows(host.settings, one)), key=lambda one: one.family)
        allowed.append(tuple(address for address in named[:1] if address in permitted))
    return Need(need.backend, tuple(allowed))


def _is_asked_for(host: Host, address: Address) -> bool:
    settings = host.settings
    return (
        matches_rules(address, settings.use)
        or address.interface in gloo_interfaces(settings)
        or (lists_nccl_interfaces(settings) and nccl_allows(settings, address))
    )


def _ours_permit(host: Host, address: Address) -> bool:
    if address.interface in host.settings.fabric_interfaces and not _is_asked_for(host, address):
        return False
    # `use` and `avoid` govern traffic between hosts, which loopback never carries.
    use, avoid = host.settings.use, host.settings.avoid
    return address.is_loopback or ((not use or matches_rules(address, use)) and not matches_rules(address, avoid))


# A report's links, arranged by the address that they lead to.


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
