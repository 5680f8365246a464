"""The doctor's full account of a report."""

from __future__ import annotations

import shlex

from trainwire._net.choose import Choice
from trainwire._net.explain.causes import observation
from trainwire._net.explain.collectives import render_collectives
from trainwire._net.explain.render import describe_choice, render_matrix, section, table
from trainwire._net.explain.unconfigured import predict
from trainwire._net.explain.verdict import Verdict
from trainwire._net.explain.words import Names, count, printable, speed
from trainwire._net.pin import exports_for
from trainwire._net.report import Link, RdmaPort, Report, endpoint

_MAX_HOSTS = 8


def render_examination(verdict: Verdict, verbose: bool) -> str:
    report, choice = verdict.report, verdict.choice
    shown = range(len(report.hosts) if verbose else min(len(report.hosts), _MAX_HOSTS))
    if choice is None:
        blocks = [str(verdict.error())]
    else:
        lead = "May train" if choice.one_way else "Can train"
        if report.nccl_failure:
            lead += " with Gloo only"
        if not verdict.can_train:
            lead = "Cannot train, since the check failed"
        blocks = [f"{lead}: {count(len(report.hosts), 'host')}, {describe_choice(report, choice)}."]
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
