"""Findings and choices as plain text."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence

from trainwire._net.choose import Choice, Mesh
from trainwire._net.explain.causes import OUTCOME_WORDS
from trainwire._net.explain.diagnose import Diagnosis
from trainwire._net.explain.words import Names, listing, printable, span_of, speed
from trainwire._net.reach import Option, Reach
from trainwire._net.report import Finding, Report

_WIDTH = 100
_MARGIN = 9
_MATRIX_HOSTS = 8
_MAX_COMMANDS = 12
_WORTH_SAYING_SLOWER = 1.5


def describe_choice(report: Report, choice: Choice) -> str:
    """As in: over data0 (10.78.0.0/24, 4.7 Gbit/s, MTU 9000); eth0 is 24x slower"""
    if report.tunnels:
        return "through SSH tunnels, since the hosts cannot connect directly"
    reach = Reach(report)
    meshes = [mesh for mesh in choice.meshes if mesh.backend == report.backend]
    picks = _in_use(meshes)
    if all(pick.address.is_loopback for pick in picks):
        return "over loopback"
    mbit = min(map(reach.mbit, picks))
    facts = [listing(list(dict.fromkeys(str(pick.address.subnet) for pick in picks)))]
    if math.isfinite(mbit):
        facts.append(_speeds(mbit, max(map(reach.mbit, picks)), len(picks) > len(report.hosts)))
    facts += [f"MTU {min(pick.address.mtu for pick in picks)}"]
    spans = dict.fromkeys(span_of(host.settings.ports) for host in report.hosts if host.settings.ports)
    facts += [f"ports {listing(list(spans))}"] if spans else []
    facts += ["through NAT"] if any(pick.is_translated for pick in picks) else []
    text = f"over {_interfaces(picks)} ({', '.join(facts)})"

    in_use = {pick.address.interface for pick in picks if pick.host == 0}
    rivals = [option for option in meshes[0].working[0] if option.address.interface not in in_use]
    runner_up = max(rivals, key=reach.mbit, default=None)
    if runner_up and math.isfinite(mbit) and 0 < reach.mbit(runner_up) * _WORTH_SAYING_SLOWER < mbit:
        ratio = mbit / reach.mbit(runner_up)
        text += f"; {runner_up.address.interface} is {ratio:.{0 if ratio >= 3 else 1}f}x slower"
    gloo = _in_use([mesh for mesh in choice.meshes if mesh.backend != report.backend])
    if {(pick.host, pick.address.interface) for pick in gloo} - {(pick.host, pick.address.interface) for pick in picks}:
        text += f"; Gloo over {_interfaces(gloo)}"
    return printable(text)


def _in_use(meshes: Sequence[Mesh]) -> list[Option]:
    return [option for mesh in meshes for host in range(len(mesh.picks)) for option in mesh.in_use(host)]


def _interfaces(options: Sequence[Option]) -> str:
    return listing(list(dict.fromkeys(option.address.interface for option in options)))


def _speeds(slowest: float, fastest: float, has_several_networks: bool) -> str:
    if not has_several_networks:
        return speed(slowest)
    if math.isfinite(fastest) and slowest * _WORTH_SAYING_SLOWER < fastest:
        return f"{speed(slowest)} to {speed(fastest)}"
    return f"{speed(slowest)} each"


def render_diagnosis(report: Report, diagnosis: Diagnosis, lead: str) -> str:
    first, *others = diagnosis.findings
    blocks = [f"{lead}: {first.headline}."]
    if len(diagnosis.picks) > 1:
        blocks.append(render_matrix(report, diagnosis.picks, first.hosts))
    blocks.append(_render_body(report, first))
    blocks += [f"Also, {finding.headline}.\n\n{_render_body(report, finding)}" for finding in others]
    return printable("\n\n".join(blocks))


def render_warning(report: Report, finding: Finding, lead: str = "Warning") -> str:
    lines = [f"{lead}: {finding.headline}. ({finding.code})", *section("", [finding.cause])]
    return printable("\n".join([*lines, *_render_fixes(report, finding)]))


def render_matrix(report: Report, picks: Sequence[Option], focus: Sequence[int] = ()) -> str:
    """On a large cluster: a few of the hosts in focus, beside a few of the others."""
    names = Names(report.hosts)
    rest = [index for index in range(len(picks)) if index not in focus]
    shown = sorted([*focus[: max(_MATRIX_HOSTS - len(rest), _MATRIX_HOSTS - 2)], *rest][:_MATRIX_HOSTS])
    cells = {(link.source, link.target): OUTCOME_WORDS[link.outcome] for index in shown for link in picks[index].links}
    rows = [["from \\ to", *(names[index] for index in shown)]]
    rows += [[names[a], *("." if a == b else cells.get((a, b), "not tried") for b in shown)] for a in shown]
    more = f"\n  ({len(shown)} of {len(picks)} hosts)" if len(shown) < len(picks) else ""
    return table(rows) + more


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def section(title: str, paragraphs: Sequence[str], wrap: bool = True) -> list[str]:
    lines = list(paragraphs)
    if wrap:
        lines = [line for text in paragraphs for line in textwrap.wrap(text, _WIDTH - _MARGIN, break_on_hyphens=False)]
    return [(title if number == 0 else "").ljust(_MARGIN) + line for number, line in enumerate(lines)]


def _render_body(report: Report, finding: Finding) -> str:
    explain = f"trainwire explain {finding.code}"
    details = ["trainwire doctor --verbose", explain] if report.hosts else [explain]
    details[0] += f"        ({finding.code})"
    return "\n".join(
        [
            *section("Tried", finding.tried, wrap=False),
            *section("Cause", [finding.cause]),
            *_render_fixes(report, finding),
            *section("Details", details, wrap=False),
        ]
    )


def _render_fixes(report: Report, finding: Finding) -> list[str]:
    names = Names(report.hosts)
    lines: list[str] = []
    commands = 0
    for fix in finding.fixes:
        commands += bool(fix.hosts)
        if not fix.hosts:
            lines += textwrap.wrap(fix.text, _WIDTH - _MARGIN, break_on_hyphens=False)
        elif commands <= _MAX_COMMANDS:  # never wrapped, so that it can be pasted
            where = "every host" if len(fix.hosts) == len(report.hosts) > 2 else names.of(fix.hosts)
            lines.append(f"On {where}:  {fix.text}")
    if commands > _MAX_COMMANDS:
        lines.append(f"trainwire doctor --json lists {commands - _MAX_COMMANDS} more commands.")
    return section("Fix", lines, wrap=False)
