"""Surveys the network through the workers of a Ray Train run."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ray

from trainwire._hosts.ray.cluster import contact_of
from trainwire._net import messages
from trainwire._net.explain.render import describe_choice
from trainwire._net.explain.verdict import NetworkVerdict, judge
from trainwire._net.explain.words import count
from trainwire._net.pin import Pin, pin_for
from trainwire._net.probe.prober import Prober
from trainwire._net.probe.sockets import reserve_ports
from trainwire._net.report import Backend, PortRange
from trainwire._net.settings import forwarded_variables
from trainwire._net.survey import REPLY_DEADLINE_S, survey
from trainwire._run.config import NetworkConfig, check_type

_probers: dict[bytes, Prober] = {}  # in a worker, by secret
_reserved: list[socket.socket] = []


@dataclass
class MeasuredConfig:
    """What our configs add to Ray's."""

    network: NetworkConfig | None = field(default=None, kw_only=True)
    # The backend runs in Ray's controller actor, which does not have the driver's environment.
    _variables: dict[str, str] = field(default_factory=lambda: forwarded_variables(os.environ), init=False, repr=False)

    def __post_init__(self) -> None:
        check_type(f"{type(self).__name__}(network)", self.network, NetworkConfig)


def measure(worker_group: Any, backend: Backend, config: MeasuredConfig) -> tuple[list[Pin], NetworkVerdict]:
    """Each rank's pin. Raises NetworkError."""
    cluster, network = _RayTrainWorkers(worker_group), config.network or NetworkConfig()
    try:
        verdict = judge(survey(cluster, backend, network._settings(), config._variables))
    except BaseException:
        with contextlib.suppress(ray.exceptions.RayError):
            cluster.exchange(dict.fromkeys(range(len(cluster.contacts)), messages.StopListening()))
        raise
    if verdict.choice is None:
        raise verdict.error()
    workers, hosts = count(len(worker_group), "worker"), count(len(cluster.contacts), "host")
    for line in (f"{workers} on {hosts}, {describe_choice(verdict.report, verdict.choice)}", *verdict.warnings()):
        print(f"trainwire: {line}", file=sys.stderr, flush=True)
    return [pin_for(verdict.report, verdict.choice, host) for host in cluster.host_of_rank], verdict


class _RayTrainWorkers:
    """A `Cluster` in which the lowest rank on each node stands for it."""

    def __init__(self, worker_group: Any) -> None:
        self._group = worker_group
        self._secret = secrets.token_bytes(32)
        node_ids = worker_group.execute(_node_id)
        hosts = list(dict.fromkeys(node_ids))
        nodes = {node["NodeID"]: node for node in ray.nodes()}
        self._leaders = [node_ids.index(node_id) for node_id in hosts]
        self.host_of_rank = [hosts.index(node_id) for node_id in node_ids]
        self.contacts = [contact_of(nodes[node_id]) for node_id in hosts]

    def exchange(self, requests: Mapping[int, messages.Request]) -> Mapping[int, messages.Reply]:
        call = self._group.execute_single_async
        calls = [call(self._leaders[host], _handle, self._secret, request) for host, request in requests.items()]
        return dict(zip(requests, ray.get(calls, timeout=REPLY_DEADLINE_S), strict=True))


def hold_port(within: PortRange | None) -> int:
    """In a worker: reserves a port for as long as the process lives."""
    _reserved.extend(reserve_ports(1, within))
    return int(_reserved[-1].getsockname()[1])


def _node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def _handle(secret: bytes, request: messages.Request) -> messages.Reply:
    return _probers.setdefault(secret, Prober(secret)).handle(request)
