"""Tells a broken network from a stuck program."""

from __future__ import annotations

from collections.abc import Callable

from trainwire._errors import WorkerGroupError
from trainwire._net.explain.render import describe_choice
from trainwire._net.explain.verdict import Verdict
from trainwire._net.recheck import broken_links, describe_broken
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.lifecycle.messages import LinksChecked
from trainwire._supervisor.tunnels import check_tunnels


def check_links(agents: Agents, in_use: Verdict | None, measure: Callable[[], Verdict]) -> LinksChecked:
    """It blocks. A link counts as broken only if a new measurement of the whole network agrees."""
    if in_use and in_use.report.tunnels:
        fault = check_tunnels(agents, in_use.report)
        return LinksChecked(WorkerGroupError(fault) if fault else None)
    if not (in_use and in_use.choice and (broken := broken_links(agents, in_use.report, in_use.choice))):
        return LinksChecked()
    verdict, names = measure(), agents.names
    working = {(link.source, link.target, link.ip) for link in verdict.report.links if link.ok}
    if not (broken := [link for link in broken if (link.source, link.target, link.ip) not in working]):
        return LinksChecked()
    if verdict.choice is None or verdict.choice.one_way:
        return LinksChecked(verdict.error())
    what = describe_broken(broken, names)
    return LinksChecked(
        WorkerGroupError(f"The network failed: {what}."), describe_choice(verdict.report, verdict.choice)
    )
