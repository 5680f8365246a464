"""Findings about SSH tunnels between hosts."""

from __future__ import annotations

from collections.abc import Mapping

from trainwire._net.explain import codes
from trainwire._net.explain.words import Names
from trainwire._net.report import Finding, Fix, Report

Reasons = Mapping[tuple[int, int], str]  # by source and target; one or more lines

_MAX_PAIRS = 3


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
