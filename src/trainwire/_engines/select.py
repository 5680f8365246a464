"""Decides which engine a run uses."""

from __future__ import annotations

import os
from dataclasses import dataclass

from trainwire._config import ENGINES, ScalingConfig, check_choice
from trainwire._engines.base import Engine, Notify
from trainwire._engines.local import LocalEngine, place_locally
from trainwire._engines.ray_connection import connect_to_ray, ray_is_connected, require_ray

ENGINE_VARIABLE = "TRAINWIRE_ENGINE"


@dataclass(frozen=True)
class EngineChoice:
    name: str
    because: str

    def __str__(self) -> str:
        return ("Ray engine" if self.name == "ray" else "local engine") + (f" ({self.because})" if self.because else "")


def select_engine(asked: str | None, scaling: ScalingConfig) -> EngineChoice:
    """Raises ValueError where that engine cannot serve the run."""
    choice = _select(asked)
    if choice.name == "ray":
        require_ray(choice.because)
    else:
        place_locally(scaling)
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


def open_engine(choice: EngineChoice, secret: bytes, notify: Notify) -> Engine:
    if choice.name == "local":
        return LocalEngine(secret)
    connect_to_ray()
    from trainwire._engines.ray_core import RayEngine

    return RayEngine(secret, notify)
