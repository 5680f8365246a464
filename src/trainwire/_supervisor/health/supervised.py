"""The hang detector of an attempt that we supervise, which acts through the agents and the life cycle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from trainwire._background import Spawn
from trainwire._protocol.requests import Examine
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.health.hangs import Controls, Findings, HangDetector
from trainwire._supervisor.lifecycle import messages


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
