"""Predicts what PyTorch and TensorFlow would do on these hosts without trainwire."""

from __future__ import annotations

from collections.abc import Callable

from trainwire._net.choose import NEAR_TIE, Choice
from trainwire._net.explain.causes import observation
from trainwire._net.explain.words import Names, speed
from trainwire._net.report import Link, Report, family_of, parse_ip
from trainwire._net.settings import gloo_interfaces


def predict(report: Report, choice: Choice | None) -> dict[str, str]:
    if not report.checkups or len(report.hosts) < 2:
        return {}
    if any(host.settings.ports for host in report.hosts):
        return {}  # the ports that they would use were not probed
    names = Names(report.hosts)
    return {"PyTorch": _gloo(report, choice, names), "TensorFlow": _tensorflow(report, names)}


def _gloo(report: Report, choice: Choice | None, names: Names) -> str:
    offered = []
    for index, (host, checkup) in enumerate(zip(report.hosts, report.checkups, strict=True)):
        resolved = checkup.resolved.get(host.name)
        if interfaces := gloo_interfaces(host.settings):
            why = f"it comes first on {interfaces[0]}"
            bindable = [address.ip for address in host.addresses if address.interface == interfaces[0]]
            if not bindable:
                return f"fails: {names[index]} has no address on {interfaces[0]}"
        elif resolved is None:
            return f"stalls: the look-up of {names[index]}'s own name gets no answer"
        else:
            bindable = [ip for ip in resolved if parse_ip(ip).is_loopback or host.address(ip)]
            why = "its name resolves to that" if bindable else "its name resolves to none of its addresses"
        ip = bindable[0] if bindable else "127.0.0.1"
        if problem := _problem(report, names, index, ip, lambda link: True):
            return f"fails: {names[index]} would offer {ip}, because {why}; {problem}"
        offered.append(ip)

    if len({family_of(ip) for ip in offered}) > 1:
        return "fails: the host names resolve to a mix of IPv4 and IPv6"
    rates = [link.mbit for link in report.links if link.mbit is not None and offered[link.target] == link.ip]
    best = [link.mbit for pick in (choice.meshes[0].picks if choice else ()) for link in pick.links if link.mbit]
    if rates and best and min(rates) < NEAR_TIE * min(best):
        return f"works, but over {offered[0]} at {speed(min(rates))}, not {speed(min(best))}"
    return f"works, over {offered[0]}"


def _tensorflow(report: Report, names: Names) -> str:
    for source, checkup in enumerate(report.checkups):
        if checkup.proxy_variables:
            return f"likely fails: on {names[source]}, {checkup.proxy_variables[0]} sends gRPC through the proxy"
        for target, peer in enumerate(report.hosts):
            if target == source or peer.name not in checkup.resolved:
                continue
            resolved = checkup.resolved[peer.name]
            if not resolved:
                return f"fails with host names in TF_CONFIG: {names[source]} cannot resolve {peer.name}"

            def from_here(link: Link, source: int = source) -> bool:
                # TensorFlow listens on the port that TF_CONFIG names, so a port filter need not stop it.
                return link.source == source and link.open_port is None

            problems = [_problem(report, names, target, ip, from_here) for ip in resolved]
            if all(problems):
                mistake = f"{names[source]} takes {peer.name} for {resolved[0]}"
                return f"fails with host names in TF_CONFIG: {mistake}; {problems[0]}"
    return "works with host names in TF_CONFIG, on an open port"


def _problem(report: Report, names: Names, target: int, ip: str, counts: Callable[[Link], bool]) -> str:
    """Why peers cannot use `ip` for the target; empty if nothing speaks against it."""
    links = [link for link in report.links if (link.target, link.ip) == (target, ip)]
    if failed := next((link for link in links if not link.ok and counts(link)), None):
        return observation(failed, names)
    if links:
        return ""
    if parse_ip(ip).is_loopback:
        return "a peer that dials it reaches itself"
    if parse_ip(ip).is_link_local:
        return "a link-local address means nothing on another host"
    host = report.hosts[target]
    return "" if host.address(ip) or ip == host.known_as else f"{names[target]} does not hold that address"
