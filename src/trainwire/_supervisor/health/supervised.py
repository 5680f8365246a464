"""The checks of an attempt that act through its agents: the hang detector, and the one of its links."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from trainwire._agent.protocol.requests import Examine
from trainwire._background import Spawn
from trainwire._errors import WorkerGroupError
from trainwire._net.explain.render import describe_choice
from trainwire._net.explain.verdict import NetworkVerdict
from trainwire._net.timing import broken_links, describe_broken
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.health.hangs import Controls, Findings, HangDetector
from trainwire._supervisor.lifecycle import messages
from trainwire._supervisor.lifecycle.messages import LinksChecked
from trainwire._supervisor.tunnels import check_tunnels


def supervised_detector(
    context: RunContext, agents: Agents, spawn: Spawn, post: Callable[[object], None]
) -> HangDetector:
    def examine(ranks: list[int], then: Callable[[Findings], None]) -> None:
        by_host = defaultdict(list)
        for rank in ranks:
            by_host[agents.host_of_rank[rank]].append(rank)
        asked = {host: Examine(group) for host, group in by_host.items() if not agents.is_quiet(host)}
        spawn(
            lambda: agents.call_all(asked, Findings),
            lambda replies: then({rank: one for found in replies.values() for rank, one in found.items()}),
        )

    controls = Controls(
        note=context.recorder.note,
        save=context.recorder.save,
        examine=examine,
        check_links=lambda: post(messages.Stalled()),
        fail=lambda fault: post(messages.Failed(fault)),
    )
    hosts = [agents.names[host] for host in agents.host_of_rank]
    config = context.config.failure_config
    return HangDetector(hosts, config, controls, is_script=context.job.is_script, ends_on_proof=True)


# Tells a broken network from a stuck program.


def check_links(agents: Agents, in_use: NetworkVerdict | None, measure: Callable[[], NetworkVerdict]) -> LinksChecked:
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
