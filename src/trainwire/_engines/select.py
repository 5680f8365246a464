"""Decides which engine a run uses."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainwire._config import ENGINES, RunConfig, ScalingConfig, check_choice
from trainwire._engines.base import Engine
from trainwire._engines.local import LocalEngine, this_machine
from trainwire._engines.ray_connection import connect_to_ray, ray_is_connected, require_ray
from trainwire._placement.explain import explain_shortfall
from trainwire._placement.model import Request
from trainwire._placement.plan import plan

ENGINE_VARIABLE = "TRAINWIRE_ENGINE"


@dataclass(frozen=True)
class EngineChoice:
    name: str
    because: str

    def __str__(self) -> str:
        return ("Ray engine" if self.name == "ray" else "local engine") + (f" ({self.because})" if self.because else "")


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
    choice = _select(asked)
    if choice.name == "ray":
        require_ray(choice.because)
    return choice


def _select(asked: str | None) -> EngineChoice:
    if asked:
        return EngineChoice(asked, f"engine={asked!r}")
    if name := os.environ.get(ENGINE_VARIABLE):
        check_choice(ENGINE_VARIABLE + "={}", name, ENGINES)
        return EngineChoice(name, f"{ENGINE_VARIABLE}={name}")
    if ray_is_connected():
        return EngineChoice("ray", "ray.init() was called")
    return EngineChoice("ray", "RAY_ADDRESS is set") if os.environ.get("RAY_ADDRESS") else EngineChoice("local", "")


def open_engine(choice: EngineChoice, secret: bytes, runtime_env: Mapping[str, Any], with_gpus: bool) -> Engine:
    if choice.name == "local":
        return LocalEngine(secret, runtime_env, this_machine(with_gpus))
    connect_to_ray()
    from trainwire._engines.ray_core import RayEngine

    return RayEngine(secret, runtime_env)
