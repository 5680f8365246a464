"""Findings about a range of ports, and about the NAT that one can cross."""

from __future__ import annotations

from collections.abc import Sequence

from trainwire._net.choose import choose
from trainwire._net.explain import codes
from trainwire._net.explain.firewall import span_of
from trainwire._net.explain.words import Names, listing
from trainwire._net.nat import lookalikes, port_shares, sighted_addresses
from trainwire._net.reach import Option
from trainwire._net.report import Finding, Fix, Host, Link, Report
from trainwire._net.settings import OUTSIDE_VARIABLE, PORTS_VARIABLE

_MAX_SHOWN = 4
_WAYS_AROUND_NAT = (
    Fix("Or, in containers: use the host's network (docker run --network host)."),
    Fix("Or, in a cloud: put the hosts in one private network, and let them reach each other in it."),
    Fix("Or, across sites: join the hosts in a VPN such as WireGuard. trainwire will find its addresses."),
)


def suggest_range(condition: str) -> Fix:
    return Fix(f"{condition}, name it on every host, as in {PORTS_VARIABLE}=20000-20999. The job then stays inside it.")


def explain_nat(report: Report, picks: Sequence[Option], failed: Sequence[Link]) -> tuple[str, list[Fix]]:
    names, sighted = Names(report.hosts), sighted_addresses(report)
    outside = {
        link.target: link.via or sighted[link.target][0] for link in failed if link.via or link.target in sighted
    }
    seen = [f"{names[i]} holds {picks[i].address.ip} but is known as {ip}" for i, ip in sorted(outside.items())]
    if not (tried := sorted({link.target for link in failed if link.via})):
        cause = (
            f"NAT: {listing(seen)}. Workers give their peers the address that a host holds, "
            "on random ports, so a forwarded master port is not enough."
        )
        lacking = [index for index, host in enumerate(report.hosts) if not host.settings.ports]
        cause += f" No range of ports is set on {names.of(lacking)}." if 0 < len(lacking) < len(picks) else ""
        return cause, [suggest_range("If a range of ports is forwarded to each host"), *_WAYS_AROUND_NAT]

    def forward(index: int) -> Fix:
        span = span_of(report.hosts[index].job_ports or report.hosts[index].port_range)
        return Fix(f"Forward TCP {span} from {outside[index]} to the same ports on {picks[index].address.ip}.")

    return f"NAT: {listing(seen)}. The job's ports are not forwarded from there, or a firewall stops them.", [
        *map(forward, tried[:_MAX_SHOWN]),
        Fix(f"If another address leads to a host, set {OUTSIDE_VARIABLE} to it there."),
        Fix("Hosts behind one outside address each need a range of their own."),
        *_WAYS_AROUND_NAT,
    ]


def library_missing(hosts: Sequence[Host]) -> Finding:
    lacking = tuple(index for index, host in enumerate(hosts) if host.lacks_library)
    return Finding(
        code=codes.LIBRARY_MISSING,
        headline=f"a range of ports needs trainwire's C library, which is missing on {Names(hosts).of(lacking)}",
        cause="trainwire was built without a working C compiler, or not on Linux.",
        fixes=(
            Fix(
                "Install a compiler (on Debian: apt-get install gcc libc6-dev), then trainwire again (--no-cache-dir)."
            ),
            Fix(f"Or do without {PORTS_VARIABLE}."),
        ),
        hosts=lacking,
    )


def no_free_port(host: Host) -> Finding:
    return Finding(
        code=codes.PORTS_EXHAUSTED,
        headline=f"no port in {span_of(host.port_range)} is free on {host.name}",
        cause="Other jobs or programs listen on them.",
        fixes=(Fix(f"Widen {PORTS_VARIABLE}, or stop what holds the ports (ss -ltnp names it)."),),
    )


def too_few_to_share(report: Report) -> Finding | None:
    if not any(link.via for link in report.links) or not (choice := choose(report)):
        return None
    if all(share is None or share[0] <= share[1] for share in port_shares(report, choice.picks)):
        return None
    alike = lookalikes(choice.picks)
    return Finding(
        code=codes.PORTS_EXHAUSTED,
        headline=f"the range of ports is too small to split among {Names(report.hosts).of(alike)}",
        cause="They hold the same private address, so only their ports can tell them apart.",
        fixes=(Fix(f"Widen {PORTS_VARIABLE}, or give each host a private address of its own."),),
        hosts=tuple(sorted(alike)),
    )
