"""Runs all workers on this machine, with the agent inside the driver."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from concurrent.futures import Future
from typing import Concatenate

from trainwire._config import ScalingConfig, resources_of
from trainwire._engines.base import P, PlacedHost, T
from trainwire._engines.gpus import share_out, visible_gpus
from trainwire._net.inventory import read_kernel_file
from trainwire._worker.agent import HostAgent


def place_locally(scaling: ScalingConfig) -> PlacedHost:
    """Raises ValueError for what one machine cannot give. CPUs may be oversubscribed."""
    workers, resources = scaling.num_workers, resources_of(scaling)
    if scaling.placement_strategy == "STRICT_SPREAD" and workers > 1:
        raise ValueError(f"placement_strategy='STRICT_SPREAD' needs {workers} hosts, and the local engine has one.")
    if custom := sorted(resources.keys() - {"CPU", "GPU", "memory"}):
        raise ValueError(f"resources_per_worker: only a Ray cluster has {custom[0]!r}, and this run is local.")
    gpus: list[tuple[str, ...]] | None = [()] * workers
    if scaling.use_gpu:
        found = visible_gpus()
        gpus = share_out(found, workers, resources["GPU"])
    if gpus is None:
        raise ValueError(
            f"use_gpu=True: {workers} x {resources['GPU']:g} GPU do not fit the {len(found)} visible here."
        )
    share = (scaling.resources_per_worker or {}).get("CPU") or usable_cpus() / workers
    return PlacedHost(socket.gethostname(), tuple(gpus), threads=max(1, int(share)))


def usable_cpus() -> float:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees all of the machine's cores, but is throttled past its quota.
    version1 = [read_kernel_file(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]
    quota, period = read_kernel_file("/sys/fs/cgroup/cpu.max").split() or version1
    return min(cpus, int(quota) / int(period)) if quota.isdigit() else cpus


class LocalEngine:
    shares_interpreter = True

    def __init__(self, secret: bytes) -> None:
        self._agent = HostAgent(secret, dict(os.environ))

    def place(self, scaling: ScalingConfig) -> list[PlacedHost]:
        return [place_locally(scaling)]

    def submit(
        self, host: int, method: Callable[Concatenate[HostAgent, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(method(self._agent, *args, **kwargs))
        except (OSError, ValueError) as error:
            future.set_exception(error)
        return future

    def explain(self, error: BaseException) -> str:
        return f"failed: {error}"

    def close(self) -> None:
        self._agent.stop()
