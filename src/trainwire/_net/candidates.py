"""Which addresses a job may use, before anything is measured."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from trainwire._net.report import TAKES_ADDRESSES, Address, Backend, Host, parse_ip
from trainwire._net.settings import gloo_interfaces, lists_nccl_interfaces, matches_rules, nccl_allows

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
