"""Runs workers on a Ray cluster: a placement group on each node holds their resources, and an actor forks them."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from trainwire._background import Notify, in_background
from trainwire._errors import ControllerError
from trainwire._hosts.placement import Cluster, Node, Request, Resources, if_idle, plan
from trainwire._hosts.provider import EngineChoice, Gpus, HostProvider, Needs
from trainwire._hosts.ray import cluster
from trainwire._hosts.ray.actor import ActorStream, AgentActor, explain
from trainwire._link.channel import Stream
from trainwire._run.config import ScalingConfig
from trainwire._run.config.variables import describe_unsent, job_variables

_STOP_S = 6.0
_GPU_QUERY_S = 60.0  # it may wait for the job's runtime_env
_PING_S = 0.75
_CALLS_AT_ONCE = 8  # a read and a write, and those left over from a broken connection
_VISIBLE_S = 0.5


class RayProvider(HostProvider):
    """Each node has a group of its own, so that losing one host costs no other its reservation.

    The groups and the actors belong to the driver, so Ray removes them if it is killed.
    """

    is_shared = True
    has_ray = True
    manager = "Ray"
    sends_files_directly = True
    runtime_env_keys = None

    def __init__(self, choice: EngineChoice, needs: Needs, notify: Notify) -> None:
        self.notify = notify
        self._secret = needs.secret
        self._runtime_env = dict(needs.runtime_env)
        self._groups = Groups()
        self._reserved: dict[str, Any] = {}
        self._demand: Any = None
        self._actors: dict[str, Any] = {}
        self._comparison: Future[None] | None = None

    def open(self, scaling: ScalingConfig, unspecified: Collection[str] = ()) -> ScalingConfig:
        """Workers see only the GPUs that they reserve, and a script that finds none may quietly use the CPU."""
        if "gpus" not in unspecified or scaling.use_gpu:
            return scaling
        with_gpus = replace(
            scaling, use_gpu=True, resources_per_worker={**(scaling.resources_per_worker or {}), "GPU": 1}
        )
        return with_gpus if plan(Request.of(with_gpus), if_idle(cluster.look().nodes)) else scaling

    def look(self) -> Cluster:
        if self._demand and self._groups.is_ready(self._demand):
            self.ask_for_more(None, ())  # it holds the very room that the plan needs
        return cluster.look()

    def acquire(self, bundles: Mapping[str, Sequence[Resources]], seconds: float) -> dict[str, list[Gpus]] | None:
        for node, wanted in bundles.items():
            self._reserved[node] = self._groups.create(wanted, "PACK", [{cluster.NODE_ID_LABEL: node}] * len(wanted))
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

    def threads_for(self, node: Node, cpus: float | None, workers: int) -> int:
        return max(1, int(cpus or 1))

    def start_agent(self, node: str) -> Stream:
        actor: Any = ray.remote(num_cpus=0)(AgentActor)
        where = NodeAffinitySchedulingStrategy(node, soft=False)
        try:
            actor = actor.options(
                scheduling_strategy=where, runtime_env=self._runtime_env or None, max_concurrency=_CALLS_AT_ONCE
            )
            self._actors[node] = actor.remote(self._secret, job_variables(os.environ, self.words_in_code()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"RunConfig(worker_runtime_env): {error}") from None
        if not self._comparison:
            self._comparison = in_background(self._compare_variables)
        return ActorStream(self._actors[node])

    def release(self, node: str) -> None:
        if actor := self._actors.pop(node, None):
            ray.kill(actor)
        if node in self._reserved:
            self._groups.remove([self._reserved.pop(node)])

    def ping(self, node: Node) -> Literal["up", "silent", "refused"]:
        """The kernel accepts a connection to the raylet even while every process there is starved."""
        try:
            if node.contact.known_as and not cluster.is_client():
                socket.create_connection((node.contact.known_as, node.contact.known_ports[0]), _PING_S).close()
            return "up"
        except OSError as error:
            return "refused" if isinstance(error, ConnectionRefusedError) else "silent"

    def draining(self) -> dict[str, int]:
        return cluster.draining()

    def close(self) -> None:
        if not ray.is_initialized():
            return
        try:
            stops = [actor.stop.remote() for actor in self._actors.values()]
            ray.wait(stops, num_returns=len(stops), timeout=_STOP_S)
        finally:
            for actor in self._actors.values():
                ray.kill(actor)
            self._actors.clear()
            self._groups.close()

    def _compare_variables(self) -> None:
        """For the first placement, whose agents have all been asked for by the time that one answers."""
        by_node: dict[str, tuple[str, dict[str, str | None]]] = {}
        while waiting := {node: actor for node, actor in dict(self._actors).items() if node not in by_node}:
            answers = {node: actor.describe.remote().future() for node, actor in waiting.items()}
            by_node |= {node: answer.result() for node, answer in answers.items()}
        given = self._runtime_env.get("env_vars") or {}
        for line in describe_unsent(os.environ, given, dict(by_node.values()), self.words_in_code()):
            self.notify(line)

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
            raise ControllerError(f"A GPU host {explain(error)}", error) from None
        except ray.exceptions.RayError:
            return None


def _as_demand(request: Request, avoid: Sequence[str]) -> tuple[list[Resources], str, list[dict[str, str]]]:
    unit = request.per_host or 1
    bundle = {name: amount * unit for name, amount in request.each.items()}
    if bundle.get("GPU", 0) > 1:
        bundle["GPU"] = -(-bundle["GPU"] // 1)  # Ray takes no fraction above one
    size = request.least // unit
    elsewhere = {cluster.NODE_ID_LABEL: f"!in({','.join(avoid)})"} if avoid else {}
    selectors = [elsewhere | dict(request.selectors[index % len(request.selectors)]) for index in range(size)]
    return [bundle] * size, "STRICT_SPREAD" if request.per_host else request.strategy, selectors


class Groups:
    """The placement groups of one run, none of which outlives its driver."""

    def __init__(self) -> None:
        self._live: list[Any] = []
        self._reaper: Any = None

    def create(self, bundles: Sequence[Resources], strategy: str, selectors: Sequence[Mapping[str, str]]) -> Any:
        labels = [dict(selector) for selector in selectors]
        group = ray.util.placement_group([dict(bundle) for bundle in bundles], strategy, bundle_label_selector=labels)
        self._live.append(group)
        if reaper := self._reaper or self._start_reaper():
            reaper.add.remote(group)
        return group

    def is_ready(self, group: Any) -> bool:
        return bool(ray.util.placement_group_table(group)["state"] == "CREATED")

    def remove(self, groups: Sequence[Any]) -> None:
        """Waits a moment for the room to show, or a plan made next would find these nodes busy."""
        for group in groups:
            ray.util.remove_placement_group(group)
            self._live.remove(group)
        ids, deadline = tuple(group.id.hex() for group in groups), time.monotonic() + _VISIBLE_S
        while ids and time.monotonic() < deadline:
            if not any(name.endswith(ids) for free in cluster.free_resources().values() for name in free):
                break
            time.sleep(0.02)

    def close(self) -> None:
        self.remove(list(self._live))
        if self._reaper:
            ray.kill(self._reaper)
            self._reaper = None

    def _start_reaper(self) -> Any:
        """Ray frees a group when its job ends. A driver inside an actor, such as a Tune trial, may end long before."""
        context = ray.get_runtime_context()
        if not cluster.is_client() and not cluster.is_jobs_own_driver():
            actor: Any = ray.remote(num_cpus=0)(_GroupReaper)
            here = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
            self._reaper = actor.options(lifetime="detached", scheduling_strategy=here).remote(os.getpid(), self._live)
        return self._reaper


class _GroupReaper:
    def __init__(self, driver: int, groups: list[Any]) -> None:
        self._groups = groups
        threading.Thread(target=self._tidy_after, args=(driver,), daemon=True).start()

    def add(self, group: Any) -> None:
        self._groups.append(group)

    def _tidy_after(self, driver: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(driver)
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        for group in self._groups:
            ray.util.remove_placement_group(group)
        os._exit(0)
