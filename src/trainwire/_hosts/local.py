"""Runs all workers on this machine, with the agent inside the driver."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Mapping, Sequence

import psutil

from trainwire._agent.resources import usable_cpus, visible_gpus
from trainwire._agent.server import AgentServer
from trainwire._hosts.placement import Cluster, Node, Resources
from trainwire._hosts.provider import Gpus, HostProvider, Needs, gpus_for
from trainwire._link.channel import Stream
from trainwire._net.survey import Contact

_NODE_ID = "local"


def this_machine(with_gpus: bool, variables: Mapping[str, str] | None = None) -> Node:
    """Its CPUs may be oversubscribed. Looking for GPUs can take a second."""
    total = {"CPU": usable_cpus(), "memory": psutil.virtual_memory().total}
    total |= {"GPU": len(visible_gpus(variables))} if with_gpus else {}
    return Node(_NODE_ID, socket.gethostname(), total, {**total, "CPU": math.inf}, {}, True, Contact())


class LocalProvider(HostProvider):
    shares_interpreter = True

    def __init__(self, needs: Needs) -> None:
        self._secret = needs.secret
        self._environ = {**os.environ, **needs.variables}
        self._node = this_machine(needs.uses_gpus, needs.variables)
        self._agent: AgentServer | None = None

    def look(self) -> Cluster:
        return Cluster((self._node,))

    def acquire(self, bundles: Mapping[str, Sequence[Resources]], seconds: float) -> dict[str, list[Gpus]]:
        gpus = visible_gpus(self._environ) if self._node.total.get("GPU") else []
        return {node: gpus_for(on_node, gpus) for node, on_node in bundles.items()}

    def threads_for(self, node: Node, cpus: float | None, workers: int) -> int:
        return max(1, int(cpus or node.total["CPU"] / workers))

    def start_agent(self, node: str) -> Stream:
        self._agent = AgentServer(self._secret, self._environ)
        return self._agent.channel

    def release(self, node: str) -> None:
        self.close()

    def close(self) -> None:
        if self._agent:
            self._agent.stop()
