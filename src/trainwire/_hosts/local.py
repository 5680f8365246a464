"""Runs all workers on this machine, with the agent inside the driver."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import psutil

from trainwire._agent.server import AgentServer
from trainwire._hosts.gpus import share_out, visible_gpus
from trainwire._hosts.provider import Gpus, HostProvider
from trainwire._net.inventory import read_kernel_file
from trainwire._net.survey import Contact
from trainwire._placement.model import Cluster, Node, Resources
from trainwire._protocol.channel import Stream

_NODE_ID = "local"


def this_machine(with_gpus: bool) -> Node:
    """Its CPUs may be oversubscribed. Looking for GPUs can take a second."""
    total = {"CPU": usable_cpus(), "memory": psutil.virtual_memory().total}
    total |= {"GPU": len(visible_gpus())} if with_gpus else {}
    return Node(_NODE_ID, socket.gethostname(), total, {**total, "CPU": math.inf}, {}, True, Contact())


def usable_cpus() -> float:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees all of the machine's cores, but is throttled past its quota.
    version1 = [read_kernel_file(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]
    quota, period = read_kernel_file("/sys/fs/cgroup/cpu.max").split() or version1
    return min(cpus, int(quota) / int(period)) if quota.isdigit() else cpus


class LocalProvider(HostProvider):
    shares_interpreter = True

    def __init__(self, secret: bytes, runtime_env: Mapping[str, Any], node: Node) -> None:
        self._secret = secret
        self._environ = {**os.environ, **(runtime_env.get("env_vars") or {})}
        self._node = node
        self._agent: AgentServer | None = None

    def look(self) -> Cluster:
        return Cluster((self._node,))

    def acquire(self, bundles: Mapping[str, Sequence[Resources]], seconds: float) -> dict[str, list[Gpus]]:
        return {node: self._gpus(on_node) for node, on_node in bundles.items()}

    def threads_for(self, cpus: float | None, workers: int) -> int:
        return max(1, int(cpus or self._node.total["CPU"] / workers))

    def start_agent(self, node: str) -> Stream:
        self._agent = AgentServer(self._secret, self._environ)
        return self._agent.channel

    def release(self, node: str) -> None:
        self.close()

    def close(self) -> None:
        if self._agent:
            self._agent.stop()

    def _gpus(self, bundles: Sequence[Resources]) -> list[Gpus]:
        each = bundles[0].get("GPU")
        workers = bundles.count(bundles[0])
        return (share_out(visible_gpus(), workers, each) if each else None) or [()] * len(bundles)
