"""Runs workers on a Ray cluster: a placement group on each node holds their resources, and an actor forks them."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from trainwire._engines import ray_view
from trainwire._engines.base import Gpus, P, T
from trainwire._engines.ray_actor import AgentActor
from trainwire._engines.ray_groups import Groups
from trainwire._errors import ControllerError
from trainwire._placement.model import Cluster, Node, Request, Resources
from trainwire._worker.agent import HostAgent

_STOP_S = 6.0
_GPU_QUERY_S = 60.0  # it may wait for the job's runtime_env
_KNOCKS = 5
_KNOCK_S = 1.0


class RayEngine:
    """Each node has a group of its own, so that losing one host costs no other its reservation.

    The groups and the actors belong to the driver, so Ray removes them if it is killed.
    """

    shares_interpreter = False

    def __init__(self, secret: bytes, runtime_env: Mapping[str, Any] | None = None) -> None:
        self._secret = secret
        self._runtime_env = dict(runtime_env or {})
        self._groups = Groups()
        self._reserved: dict[str, Any] = {}
        self._demand: Any = None
        self._actors: dict[str, Any] = {}

    def look(self) -> Cluster:
        if self._demand and self._groups.is_ready(self._demand):
            self.ask_for_more(None, ())  # it holds the very room that the plan needs
        return ray_view.look()

    def reserve(self, bundles: Mapping[str, Sequence[Resources]], seconds: float) -> dict[str, list[Gpus]] | None:
        for node, wanted in bundles.items():
            self._reserved[node] = self._groups.create(wanted, "PACK", [{ray_view.NODE_ID_LABEL: node}] * len(wanted))
        deadline = time.monotonic() + seconds
        is_granted = all(self._reserved[node].wait(max(0.05, deadline - time.monotonic())) for node in bundles)
        if is_granted and (gpus := self._gpus_of(bundles)) is not None:
            return gpus
        self._groups.remove([self._reserved.pop(node) for node in bundles])
        return None

    def ask_for_more(self, request: Request | None, avoid: Sequence[str]) -> None:
        if request is None and self._demand:
            self._groups.remove([self._demand])
            self._demand = None
        elif request and not self._demand:
            self._demand = self._groups.create(*_as_demand(request, avoid))

    def threads_for(self, cpus: float | None, workers: int) -> int:
        return max(1, int(cpus or 1))

    def start_agent(self, node: str) -> None:
        actor: Any = ray.remote(num_cpus=0)(AgentActor)
        where = NodeAffinitySchedulingStrategy(node, soft=False)
        try:
            actor = actor.options(scheduling_strategy=where, runtime_env=self._runtime_env or None)
            self._actors[node] = actor.remote(self._secret, os.environ.get("OMP_NUM_THREADS"))
        except (TypeError, ValueError) as error:
            raise ValueError(f"RunConfig(worker_runtime_env): {error}") from None

    def release(self, node: str) -> None:
        if actor := self._actors.pop(node, None):
            ray.kill(actor)
        if node in self._reserved:
            self._groups.remove([self._reserved.pop(node)])

    def submit(
        self, node: str, method: Callable[Concatenate[HostAgent, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        future: Future[T] = self._actors[node].call.remote(method, args, kwargs).future()
        return future

    def is_loss(self, error: BaseException) -> bool:
        return not isinstance(error, ray.exceptions.RayTaskError | OSError)

    def explain(self, error: BaseException) -> str:
        if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in str(error):
            return f"ran out of memory, and Ray ended its workers.\n\n{error}"
        if "No module named 'trainwire'" in str(error):
            return "lacks trainwire. Install it on every node, or name it in the `pip` list of a runtime_env."
        if isinstance(error, ray.exceptions.RayTaskError | OSError):
            return f"failed: {getattr(error, 'cause', error)}"
        return f"was lost.\n\n{error}"

    def answers(self, node: Node) -> bool:
        """The kernel accepts a connection to the raylet even while every process there is starved."""
        if ray_view.is_client() or not node.contact.known_as:
            return True
        for _ in range(_KNOCKS):
            due = time.monotonic() + _KNOCK_S
            try:
                socket.create_connection((node.contact.known_as, node.contact.known_ports[0]), _KNOCK_S).close()
                return True
            except ConnectionRefusedError:
                return False
            except OSError:
                time.sleep(max(0.0, due - time.monotonic()))
        return False

    def draining(self) -> dict[str, int]:
        return ray_view.draining()

    def close(self) -> None:
        if not ray.is_initialized():
            return
        try:
            stops = [actor.call.remote(HostAgent.stop, (), {}) for actor in self._actors.values()]
            ray.wait(stops, num_returns=len(stops), timeout=_STOP_S)
        finally:
            for actor in self._actors.values():
                ray.kill(actor)
            self._groups.close()

    def _gpus_of(self, bundles: Mapping[str, Sequence[Resources]]) -> dict[str, list[Gpus]] | None:
        """None if a node does not say, as when it has just been lost."""

        def assigned_gpus() -> Gpus:  # nested, so that it travels by value: trainwire may be in the workers' env only
            return tuple(map(str, ray.get_gpu_ids()))

        def ask(node: str, index: int, bundle: Resources) -> Any:
            # Ray tells which GPUs a bundle holds only to something that runs in it.
            where = PlacementGroupSchedulingStrategy(self._reserved[node], index)
            task: Any = ray.remote(num_cpus=0, num_gpus=bundle["GPU"])(assigned_gpus)
            return task.options(scheduling_strategy=where).remote()

        asked = {
            node: [ask(node, index, bundle) if "GPU" in bundle else None for index, bundle in enumerate(wanted)]
            for node, wanted in bundles.items()
        }
        due = [ref for refs in asked.values() for ref in refs if ref]
        if due and ray.wait(due, num_returns=len(due), timeout=_GPU_QUERY_S)[1]:
            return None
        try:
            return {node: [ray.get(ref) if ref else () for ref in refs] for node, refs in asked.items()}
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
            raise ControllerError(f"A GPU host {self.explain(error)}", error) from None
        except ray.exceptions.RayError:
            return None


def _as_demand(request: Request, avoid: Sequence[str]) -> tuple[list[Resources], str, list[dict[str, str]]]:
    unit = request.per_host or 1
    bundle = {name: amount * unit for name, amount in request.each.items()}
    if bundle.get("GPU", 0) > 1:
        bundle["GPU"] = -(-bundle["GPU"] // 1)  # Ray takes no fraction above one
    size = request.least // unit
    elsewhere = {ray_view.NODE_ID_LABEL: f"!in({','.join(avoid)})"} if avoid else {}
    selectors = [elsewhere | dict(request.selectors[index % len(request.selectors)]) for index in range(size)]
    return [bundle] * size, "STRICT_SPREAD" if request.per_host else request.strategy, selectors
