"""Runs workers on a Ray cluster: a placement group holds their resources, and an actor on each node forks them."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Concatenate

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from trainwire._config import ScalingConfig, resources_of
from trainwire._engines.base import Notify, P, PlacedHost, T
from trainwire._engines.ray_actor import AgentActor, assigned_gpus
from trainwire._errors import TrainingFailedError
from trainwire._net.report import parse_ip
from trainwire._net.survey import Contact
from trainwire._worker.agent import HostAgent

PLACEMENT_DEADLINE_S = 600.0
_FIRST_NOTICE_S = 2.0
_NOTICE_EVERY_S = 30.0
_STOP_S = 6.0

Node = dict[str, Any]


class RayEngine:
    """The group and the actors belong to the driver's job, so Ray removes them if the driver is killed."""

    shares_interpreter = False

    def __init__(self, secret: bytes, notify: Notify) -> None:
        self._secret = secret
        self._notify = notify
        self._group: Any = None
        self._actors: list[Any] = []

    def place(self, scaling: ScalingConfig) -> list[PlacedHost]:
        bundle = resources_of(scaling)
        self._group = ray.util.placement_group([bundle] * scaling.num_workers, strategy=scaling.placement_strategy)
        self._await_group(scaling)
        bundles_on: dict[str, list[int]] = defaultdict(list)
        for index, node_id in sorted(ray.util.placement_group_table(self._group)["bundles_to_node_id"].items()):
            bundles_on[node_id].append(index)
        nodes = [node for node in _live_nodes() if node["NodeID"] in bundles_on]
        if len(nodes) < len(bundles_on):
            raise TrainingFailedError("A node left the Ray cluster just as workers were placed on it.")
        for node in nodes:
            self._start_actor(PlacementGroupSchedulingStrategy(self._group, bundles_on[node["NodeID"]][0]))
        gpus = self._gpus_of_bundles(scaling.num_workers, bundle.get("GPU", 0))
        threads = max(1, int(bundle.get("CPU", 1)))
        return [_placed(node, sorted(gpus[index] for index in bundles_on[node["NodeID"]]), threads) for node in nodes]

    def visit_all(self) -> list[PlacedHost]:
        """Starts an agent on every node, reserving nothing."""
        nodes = _live_nodes()
        for node in nodes:
            self._start_actor(NodeAffinitySchedulingStrategy(node["NodeID"], soft=False))
        return [_placed(node, [], 1) for node in nodes]

    def submit(
        self, host: int, method: Callable[Concatenate[HostAgent, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        future: Future[T] = self._actors[host].call.remote(method, args, kwargs).future()
        return future

    def explain(self, error: BaseException) -> str:
        if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in str(error):
            return f"ran out of memory, and Ray ended its workers.\n\n{error}"
        if "No module named 'trainwire'" in str(error):
            return "lacks trainwire. Install it on every node, or name it in the `pip` list of a runtime_env."
        if isinstance(error, ray.exceptions.RayTaskError):
            return f"failed: {error.cause}"
        return f"was lost.\n\n{error}"

    def close(self) -> None:
        if not ray.is_initialized():
            return
        try:
            stops = [actor.call.remote(HostAgent.stop, (), {}) for actor in self._actors]
            ray.wait(stops, num_returns=len(stops), timeout=_STOP_S)
        finally:
            for actor in self._actors:
                ray.kill(actor)
            if self._group:
                ray.util.remove_placement_group(self._group)

    def _start_actor(self, where: Any) -> None:
        actor: Any = ray.remote(num_cpus=0)(AgentActor)
        self._actors.append(
            actor.options(scheduling_strategy=where).remote(self._secret, os.environ.get("OMP_NUM_THREADS"))
        )

    def _await_group(self, scaling: ScalingConfig) -> None:
        started, patience = time.monotonic(), _FIRST_NOTICE_S
        while not self._group.wait(patience):
            bundle, free, total = resources_of(scaling), ray.available_resources(), ray.cluster_resources()
            wanted = " + ".join(f"{amount:g} {name}" for name, amount in bundle.items())
            there = ", ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in bundle)
            state = (
                f"{scaling.num_workers} x ({wanted}) under {scaling.placement_strategy}; "
                f"the cluster has {there} free on {len(_live_nodes())} hosts"
            )
            left = PLACEMENT_DEADLINE_S - (time.monotonic() - started)
            if left <= 0:
                raise TrainingFailedError(f"After {PLACEMENT_DEADLINE_S:.0f} s, Ray still has no room for {state}.")
            self._notify(f"waiting up to {left:.0f} s for {state}")
            patience = min(_NOTICE_EVERY_S, left)

    def _gpus_of_bundles(self, count: int, each: float) -> list[tuple[str, ...]]:
        if not each:
            return [()] * count
        # Ray tells which GPUs a bundle holds only to something that runs in it.
        ask: Any = ray.remote(num_cpus=0, num_gpus=each)(assigned_gpus)
        strategies = [PlacementGroupSchedulingStrategy(self._group, index) for index in range(count)]
        try:
            answers = [ask.options(scheduling_strategy=strategy).remote() for strategy in strategies]
            return list(ray.get(answers, timeout=PLACEMENT_DEADLINE_S))
        except ray.exceptions.RayError as error:
            raise TrainingFailedError(f"A GPU host {self.explain(error)}") from None


def _live_nodes() -> list[Node]:
    """The driver's node first, so that rank 0 writes its files where the user is."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    return sorted(
        nodes, key=lambda node: (node["NodeID"] != here, len(node["NodeName"]), node["NodeName"], node["NodeID"])
    )


def _placed(node: Node, gpus: list[tuple[str, ...]], threads: int) -> PlacedHost:
    return PlacedHost(node["NodeManagerHostname"], tuple(gpus), threads, contact_of(node))


def contact_of(node: Node) -> Contact:
    known_as = ""
    with contextlib.suppress(ValueError):  # a node may go by a name
        known_as = str(parse_ip(node["NodeManagerAddress"]))
    return Contact(known_as, (node["NodeManagerPort"],))
