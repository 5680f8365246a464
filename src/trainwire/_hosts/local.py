"""Runs all workers on this machine, with the agent inside the driver."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Mapping, Sequence

import psutil

from trainwire._agent.agent import HostAgent
from trainwire._agent.resources import usable_cpus, visible_gpus
from trainwire._agent.server import AgentServer
from trainwire._background import Notify
from trainwire._hosts.placement import Cluster, Node, Request, Resources, explain_shortfall, plan
from trainwire._hosts.provider import EngineChoice, Gpus, HostProvider, Needs, gpus_for
from trainwire._link.channel import Stream
from trainwire._net.survey import Contact
from trainwire._run.config import RunConfig, ScalingConfig

_NODE_ID = "local"


def this_machine(with_gpus: bool, variables: Mapping[str, str] | None = None) -> Node:
    """Its CPUs may be oversubscribed. Looking for GPUs can take a second."""
    total = {"CPU": usable_cpus(), "memory": psutil.virtual_memory().total}
    total |= {"GPU": len(visible_gpus(variables))} if with_gpus else {}
    return Node(_NODE_ID, socket.gethostname(), total, {**total, "CPU": math.inf}, {}, True, Contact())


def check_room_here(scaling: ScalingConfig, config: RunConfig) -> None:
    request, nodes = Request.of(scaling), [this_machine(scaling.use_gpu, config.worker_runtime_env.get("env_vars"))]
    if not plan(request, nodes):
        raise ValueError(f"This run is local, so the cluster is this machine. {explain_shortfall(request, nodes)}")


class LocalProvider(HostProvider):
    is_local = True
    shares_interpreter = True
    sends_files_directly = True

    def __init__(self, choice: EngineChoice, needs: Needs, notify: Notify) -> None:
        self.notify = notify
        self._secret = needs.secret
        self._environ = {**os.environ, **needs.variables}
        self._node = this_machine(needs.uses_gpus, needs.variables)
        self._agent: AgentServer | None = None

    def check(self, choice: EngineChoice, scaling: ScalingConfig, config: RunConfig) -> None:
        super().check(choice, scaling, config)
        check_room_here(scaling, config)

    def look(self) -> Cluster:
        return Cluster((self._node,))

    def acquire(self, bundles: Mapping[str, Sequence[Resources]], seconds: float) -> dict[str, list[Gpus]]:
        gpus = visible_gpus(self._environ) if self._node.total.get("GPU") else []
        return {node: gpus_for(on_node, gpus) for node, on_node in bundles.items()}

    def start_agent(self, node: str) -> Stream:
        self._agent = HostAgent.start(self._secret, self._environ)
        return self._agent.channel

    def release(self, node: str) -> None:
        self.close()

    def close(self) -> None:
        if self._agent:
            self._agent.stop()
