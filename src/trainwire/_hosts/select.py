"""Decides which engine a run uses."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trainwire._config import ENGINES, RunConfig, ScalingConfig, check_choice
from trainwire._errors import TrainingFailedError
from trainwire._hosts.local import LocalProvider, this_machine
from trainwire._hosts.provider import HostProvider
from trainwire._hosts.ray.connection import (
    address_of_last_start,
    connect_to_ray,
    ray_is_connected,
    ray_is_installed,
    ray_runs_here,
    require_ray,
)
from trainwire._net.explain.words import listing, printable
from trainwire._placement.explain import explain_shortfall
from trainwire._placement.model import Request
from trainwire._placement.plan import plan

ENGINE_VARIABLE = "TRAINWIRE_ENGINE"


@dataclass(frozen=True)
class EngineChoice:
    name: str
    because: str
    hosts: tuple[str, ...] = ()  # those that a job can be placed on
    found_at: str | None = None  # the address of a cluster that nobody asked for by name

    def __str__(self) -> str:
        words = ["Ray engine" if self.name == "ray" else "local engine"]
        if self.because:
            words.append(f"({self.because})")
        if self.hosts:
            words.append(f"on {listing(self.hosts)}")
        return printable(" ".join(words))


def check_engine(choice: EngineChoice, scaling: ScalingConfig, config: RunConfig) -> None:
    """Raises ValueError where a local run cannot be what was asked for."""
    if choice.name == "ray":
        return
    if unknown := sorted(config.worker_runtime_env.keys() - {"env_vars"}):
        raise ValueError(f"RunConfig(worker_runtime_env): only Ray can provide {unknown[0]!r}, and this run is local.")
    request, nodes = Request.of(scaling), [this_machine(scaling.use_gpu)]
    if not plan(request, nodes):
        raise ValueError(f"This run is local, so the cluster is this machine. {explain_shortfall(request, nodes)}")


def select_engine(asked: str | None) -> EngineChoice:
    """Chooses, and connects to Ray if that is the choice."""
    return with_hosts(choose_engine(asked))


def choose_engine(asked: str | None) -> EngineChoice:
    """Looks for a cluster in the order in which `ray.init()` does. It imports no Ray and opens no connection."""
    if asked:
        return EngineChoice(asked, f"engine={asked!r}")
    if name := os.environ.get(ENGINE_VARIABLE):
        check_choice(ENGINE_VARIABLE + "={}", name, ENGINES)
        return EngineChoice(name, f"{ENGINE_VARIABLE}={name}")
    if ray_is_connected():
        return EngineChoice("ray", "ray.init() was called")
    if os.environ.get("RAY_ADDRESS"):
        return EngineChoice("ray", "RAY_ADDRESS is set")
    if not (address := address_of_last_start()):
        return EngineChoice("local", "")
    if not ray_runs_here():
        return EngineChoice("local", f"this host has left the Ray cluster at {address}; `ray stop` forgets it")
    if not ray_is_installed():
        return EngineChoice("local", f"a Ray cluster runs at {address}, but this Python has no Ray")
    return EngineChoice("ray", f"found a cluster at {address}", found_at=address)


def with_hosts(choice: EngineChoice) -> EngineChoice:
    if choice.name == "local":
        return replace(choice, hosts=(socket.gethostname(),))
    require_ray(choice.because)
    try:
        connect_to_ray(choice.found_at)
    except TrainingFailedError as error:
        if not choice.found_at:
            raise
        raise TrainingFailedError(
            f"{error}\n`ray start` led to that address. To use this host alone, set {ENGINE_VARIABLE}=local."
        ) from None
    from trainwire._hosts.ray.view import look

    return replace(choice, hosts=tuple(dict.fromkeys(node.name for node in look().nodes)))


def open_provider(choice: EngineChoice, secret: bytes, runtime_env: Mapping[str, Any], with_gpus: bool) -> HostProvider:
    if choice.name == "local":
        return LocalProvider(secret, runtime_env, this_machine(with_gpus))
    connect_to_ray()
    from trainwire._hosts.ray.provider import RayProvider

    return RayProvider(secret, runtime_env)
