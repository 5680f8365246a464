"""The doctor's full account of a report."""

from __future__ import annotations

import shlex
from collections.abc import Callable

from trainwire._net.choose import NEAR_TIE, Choice
from trainwire._net.explain.causes import observation
from trainwire._net.explain.collectives import render_collectives
from trainwire._net.explain.render import render_matrix, section, table
from trainwire._net.explain.verdict import NetworkVerdict
from trainwire._net.explain.words import Names, printable, speed
from trainwire._net.pin import exports_for
from trainwire._net.report import Link, RdmaPort, Report, endpoint, family_of, parse_ip
from trainwire._net.settings import gloo_interfaces

_MAX_HOSTS = 8


def render_examination(verdict: NetworkVerdict, verbose: bool) -> str:
    report, choice = verdict.report, verdict.choice
    shown = range(len(report.hosts) if verbose else min(len(report.hosts), _MAX_HOSTS))
    if choice is None:
        blocks = [str(verdict.error())]
    else:
        blocks = [verdict.headline]
        if len(report.hosts) > 1 and not choice.one_way:
            blocks.append(render_matrix(report, choice.meshes[-1].picks))
        blocks.append(_chosen(report, choice, shown))
    if report.collectives:
        blocks.append(render_collectives(report, verbose))
    blocks += verdict.warnings()
    if predictions := predict(report, choice):
        blocks.append("Without trainwire\n" + table([[name, text] for name, text in predictions.items()]))
    # No variable can give a range, or a tunnel.
    if choice and not report.tunnels and not any(host.settings.ports for host in report.hosts):
        blocks.append(_exports(report, choice, shown))
    if any(checkup.nccl for checkup in report.checkups):
        blocks.append(_nccl_answers(report, shown))
    if any(host.rdma for host in report.hosts):
        blocks.append(_rdma(report, shown))
    if report.hosts and (verbose or len(report.hosts) == 1):
        blocks.append(_inventory(report))
    if verbose and report.links:
        names = Names(report.hosts)
        lines = [f"  {observation(link, names)}{_figures(link)}" for link in report.links]
        blocks.append("\n".join([f"Links, measured in {report.seconds:.2f} s", *lines]))
    return printable("\n\n".join(blocks))


def _chosen(report: Report, choice: Choice, shown: range) -> str:
    names = Names(report.hosts)
    rows = [["host", "for", "address", "interface", "round trip"]]
    for host in shown:
        for backend, pick in ((mesh.backend, pick) for mesh in choice.meshes for pick in mesh.in_use(host)):
            slowest = max((link.rtt_ms for link in pick.links if link.rtt_ms is not None), default=None)
            round_trip = "-" if slowest is None else f"{slowest:.2f} ms"
            outside = "".join(dict.fromkeys(f" via {link.via}" for link in pick.links if link.via))
            rows.append([names[host], backend, pick.address.ip + outside, pick.address.interface, round_trip])
    more = len(report.hosts) - len(shown)
    return table(rows) + (f"\n  and {more} more; --verbose shows all" if more else "")


def _exports(report: Report, choice: Choice, shown: range) -> str:
    names = Names(report.hosts)
    rows = [
        [
            names[host],
            "export " + " ".join(f"{k}={shlex.quote(v)}" for k, v in exports_for(report, choice, host).items()),
        ]
        for host in shown
    ]
    lines = ["To train without trainwire", table(rows)]
    if report.backend == "grpc":
        lines += section("  Note", ["Write the addresses above into TF_CONFIG."])
    elif stuck := {pick.host for mesh in choice.meshes for pick in mesh.picks if pick.address.secondary}:
        note = (
            f"No variable can name an interface's second address, so these lines may not suffice on {names.of(stuck)}."
        )
        lines += section("  Note", [note])
    return "\n".join(lines)


def _rdma(report: Report, shown: range) -> str:
    names = Names(report.hosts)
    rows = [
        [names[host], port.name, port.state, port.link_layer, port.rate, _rdma_note(port)]
        for host in shown
        for port in report.hosts[host].rdma
    ]
    return "RDMA devices (listed, not probed)\n" + table(rows)


def _rdma_note(port: RdmaPort) -> str:
    if port.is_ruled_out:
        return "left out by NCCL's settings"
    if port.lacks_device_file:
        return "cannot be opened"
    return f"{port.ip} on {port.interface}" if port.ip else ""


def _nccl_answers(report: Report, shown: range) -> str:
    names, rows = Names(report.hosts), []
    for host in shown:
        if answer := report.checkups[host].nccl:
            outcome = answer.error or f"listens at {endpoint(answer.ip, answer.port)}"
            rows.append([names[host], f"NCCL {answer.version}", outcome])
    return "The installed NCCL, asked with the chosen settings\n" + table(rows)


def _inventory(report: Report) -> str:
    names = Names(report.hosts)
    blocks = []
    for index, host in enumerate(report.hosts):
        versions = report.checkups[index].versions if report.checkups else {}
        title = ", ".join([names[index], *(f"{name} {version}" for name, version in versions.items())])
        blocks.append(
            title + "\n" + table([[a.interface, f"{a.ip}/{a.prefix}", f"MTU {a.mtu}"] for a in host.addresses])
        )
    return "\n".join(blocks)


def _figures(link: Link) -> str:
    round_trip = "" if link.rtt_ms is None else f", {link.rtt_ms:.2f} ms"
    return round_trip + ("" if link.mbit is None else f", {speed(link.mbit)}")


def predict(report: Report, choice: Choice | None) -> dict[str, str]:
    """Predicts what PyTorch and TensorFlow would do on these hosts without trainwire."""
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
