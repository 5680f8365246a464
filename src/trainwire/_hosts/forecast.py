"""Says where a request's workers would go, reserving nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import dataclass

from trainwire._background import Notify
from trainwire._config import RunConfig, ScalingConfig
from trainwire._hosts.provider import Needs
from trainwire._hosts.select import make_provider, select_engine
from trainwire._placement.explain import explain_shortfall, note_idle_hosts
from trainwire._placement.model import Node, Plan, Request
from trainwire._placement.plan import if_idle, plan


@dataclass(frozen=True)
class Forecast:
    engine: str
    nodes: tuple[Node, ...]
    plan: Plan | None
    outlook: str  # fits, busy, autoscaler or never
    explanation: str


def forecast(scaling: ScalingConfig, left_open: Collection[str], config: RunConfig, notify: Notify) -> Forecast:
    choice = select_engine(config.engine, config.hosts)
    with contextlib.closing(make_provider(choice, Needs(b"", config.worker_runtime_env), notify)) as provider:
        request = Request.of(provider.open(scaling, left_open))
        cluster = provider.look()
    nodes = cluster.nodes
    if found := plan(request, nodes):
        return Forecast(str(choice), nodes, found, "fits", note_idle_hosts(request, found, nodes))
    later = plan(request, if_idle(nodes))
    outlook = "busy" if later else "autoscaler" if cluster.has_autoscaler else "never"
    return Forecast(str(choice), nodes, later, outlook, explain_shortfall(request, nodes))
