"""Says where a request's workers would go, reserving nothing."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from trainwire._config import ScalingConfig
from trainwire._hosts.select import open_provider, select_engine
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


def forecast(scaling: ScalingConfig, engine_name: str | None) -> Forecast:
    choice, request = select_engine(engine_name), Request.of(scaling)
    with contextlib.closing(open_provider(choice, b"", {}, with_gpus=True)) as provider:
        cluster = provider.look()
    nodes = cluster.nodes
    if found := plan(request, nodes):
        return Forecast(str(choice), nodes, found, "fits", note_idle_hosts(request, found, nodes))
    later = plan(request, if_idle(nodes))
    outlook = "busy" if later else "autoscaler" if cluster.has_autoscaler else "never"
    return Forecast(str(choice), nodes, later, outlook, explain_shortfall(request, nodes))
