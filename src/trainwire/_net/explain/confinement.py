"""Findings about what the hosts were allowed, or able, to offer, and about SSH tunnels between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from trainwire._net.explain import codes
from trainwire._net.explain.words import Names, listing
from trainwire._net.reach import MAX_CANDIDATES, Need, count_holders, plausible_addresses
from trainwire._net.report import Address, Finding, Fix, Host, Report

_MAX_SHOWN = 4
Reasons = Mapping[tuple[int, int], str]  # by source and target; one or more lines
_MAX_PAIRS = 3


def settings_in_force(report: Report, need: Need) -> list[str]:
    """The user's settings, where they kept an address out of the running."""
    spelt: list[str] = []
    for host, allowed, plausible in zip(report.hosts, need.allowed, plausible_addresses(report.hosts), strict=True):
        if len(allowed) < min(len(plausible), MAX_CANDIDATES):
            spelt += _spell_settings(host, need, on_gpu=report.backend == "nccl")
    return list(dict.fromkeys(spelt))


def _spell_settings(host: Host, need: Need, on_gpu: bool) -> list[str]:
    settings = host.settings
    values = {"use": ",".join(settings.use), "avoid": ",".join(settings.avoid)}
    if need.backend == "gloo" and settings.gloo_ifname:
        values["GLOO_SOCKET_IFNAME"] = settings.gloo_ifname
    elif on_gpu:
        values |= {"NCCL_SOCKET_IFNAME": settings.nccl_ifname, "NCCL_SOCKET_FAMILY": settings.nccl_family}
    origin = f" (from {settings.nccl_file})" if settings.nccl_file else ""
    return [f"{name}={value}{origin if name.startswith('NCCL') else ''}" for name, value in values.items() if value]


def alternatives(report: Report, need: Need) -> list[Fix]:
    """What the settings rule out, judged from the inventory: the probe may not touch it."""
    holders = count_holders(report.hosts)
    unique = [
        [address for address in addresses if holders[address.ip] == 1 or address.is_loopback]
        for addresses in plausible_addresses(report.hosts)
    ]
    members = Counter(subnet for addresses in unique for subnet in {address.subnet for address in addresses})
    ruled_out = [
        address.subnet
        for addresses, allowed in zip(unique, need.allowed, strict=True)
        for address in addresses
        if address not in allowed and members[address.subnet] == len(unique)
    ]
    fixes = []
    for subnet in list(dict.fromkeys(ruled_out))[:_MAX_SHOWN]:
        interfaces = dict.fromkeys(a.interface for addresses in unique for a in addresses if a.subnet == subnet)
        fixes.append(
            Fix(f"Every host is on {subnet}, by {listing(list(interfaces))}. The setting kept the probe off it.")
        )
    return fixes


def unusable_setting(report: Report, need: Need, problem: Finding) -> Finding:
    spelt = listing(settings_in_force(report, need))
    remove = Fix("Remove the setting, and trainwire will measure all interfaces and choose.")
    keep = () if problem.code == codes.NO_ADDRESS else (Fix("To keep it, mend that network:"), *problem.fixes)
    return Finding(
        code=codes.SETTING_UNUSABLE,
        headline=f"with {spelt}, {problem.headline}",
        cause="The setting rules out every address there." if problem.code == codes.NO_ADDRESS else problem.cause,
        fixes=(remove, *alternatives(report, need), *keep),
        hosts=problem.hosts,
        tried=problem.tried,
    )


def no_address(report: Report, bare: list[int]) -> Finding:
    cause = "Loopback and fe80:: addresses cannot carry a job between hosts, and no other interface is up."
    fix = "Bring up an interface there, with an address that the other hosts can reach."
    if report.backend == "tcp4":
        cause = "LightGBM speaks only IPv4, and there is no such address but loopback."
        fix = "Give an interface there an IPv4 address that the other hosts can reach."
    return Finding(
        code=codes.NO_ADDRESS,
        headline=f"there is no usable address on {Names(report.hosts).of(bare)}",
        cause=cause,
        fixes=(Fix(fix),),
        hosts=tuple(bare),
        tried=_inventories(report, bare),
    )


def no_common_family(report: Report, lacking: dict[int, list[int]]) -> Finding:
    names = Names(report.hosts)
    family = min(lacking, key=lambda family: len(lacking[family]))
    return Finding(
        code=codes.NO_COMMON_FAMILY,
        headline=f"there is no IPv4 address on {names.of(lacking[4])}, and no IPv6 address on {names.of(lacking[6])}",
        cause="The job needs all hosts on one address family.",
        fixes=(Fix(f"Give {names.of(lacking[family])} an IPv{family} address that the other hosts can reach."),),
        hosts=tuple(lacking[family]),
        tried=_inventories(report, [lacking[4][0], lacking[6][0]]),
    )


def second_address(report: Report, stuck: dict[int, Address]) -> Finding:
    names = Names(report.hosts)
    return Finding(
        code=codes.NCCL_SECOND_ADDRESS,
        headline=f"NCCL cannot use the address at which the others reach {names.of(stuck)}",
        cause="NCCL takes an interface's first address only, and here only a later one connects.",
        fixes=(
            *(
                Fix(f"Make {address.ip} the first address of {address.interface} on {names[host]}.")
                for host, address in list(stuck.items())[:_MAX_SHOWN]
            ),
            Fix("Or train with the gloo backend, which can use any address."),
        ),
        hosts=tuple(stuck),
        tried=_inventories(report, list(stuck)),
    )


def port_in_use(host: str, port: int) -> Finding:
    return Finding(
        code=codes.PORT_IN_USE,
        headline=f"{host} cannot listen on port {port}",
        cause="The port is in use: by another program, another job, or a process there with the same rank.",
        fixes=(Fix(f"Stop what holds it (ss -ltnp 'sport = :{port}' names it), or give the job another port."),),
    )


def _inventories(report: Report, hosts: list[int]) -> tuple[str, ...]:
    names = Names(report.hosts)
    return tuple(
        f"{names[index]} has {listing([f'{a.ip} on {a.interface}' for a in _loopback_last(report.hosts[index])])}"
        for index in hosts[:_MAX_SHOWN]
    )


def _loopback_last(host: Host) -> list[Address]:
    return sorted(host.addresses, key=lambda address: address.is_loopback)


# Findings about SSH tunnels between hosts.


def offer_tunnels(setting: str) -> Fix:
    return Fix(
        f"If the hosts can log in to each other, {setting} carries the job through SSH, with no other port open."
    )


def cannot_tunnel(headline: str, cause: str, fix: str) -> Finding:
    return Finding(codes.TUNNEL_FAILED, headline, cause, (Fix(fix),))


def logins_failed(report: Report, reasons: Reasons) -> Finding:
    said = "\n".join(reasons.values())
    fixes = []
    if "Host key verification failed" in said:
        fixes.append(Fix("On each host, run such an ssh command once by hand, and check the key that it shows."))
    if "Permission denied" in said:
        fixes.append(
            Fix(
                "Give each host a key that the others accept, or, if you trust the hosts with your agent, "
                "set ForwardAgent yes for them in your own ~/.ssh/config."
            )
        )
    fixes.append(Fix("On every host, `ssh PEER true` must work for every other, with no question asked."))
    cause = "Each host logs in to each other one, with its own keys, known_hosts and ssh config."
    return _finding(report, reasons, "cannot log in to", cause, fixes)


def forwarding_failed(report: Report, reasons: Reasons) -> Finding:
    cause = "The login works, but a forwarded port does not: sshd may forbid forwarding, or the link may have failed."
    fix = Fix(
        "sshd needs AllowTcpForwarding yes or local, and no PermitOpen that leaves out 127.0.0.0/8. "
        "The key must not be marked restrict or no-port-forwarding."
    )
    return _finding(report, reasons, "cannot forward a port to", cause, [fix])


def _finding(report: Report, reasons: Reasons, failure: str, cause: str, fixes: list[Fix]) -> Finding:
    names, pairs = Names(report.hosts), sorted(reasons)
    tried = [f"on {names[pair[0]]}, {line}" for pair in pairs[:_MAX_PAIRS] for line in reasons[pair].splitlines()]
    if len(pairs) > _MAX_PAIRS:
        tried.append(f"and {len(pairs) - _MAX_PAIRS} more")
    sources, targets = ({pair[end] for pair in pairs} for end in (0, 1))
    whom = "each other" if sources == targets else names.of(targets)
    headline = f"there is no tunnel, since {names.of(sources)} {failure} {whom}"
    return Finding(codes.TUNNEL_FAILED, headline, cause, tuple(fixes), tuple(sorted(sources | targets)), tuple(tried))
