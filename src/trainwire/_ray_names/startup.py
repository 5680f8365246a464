"""`ray.init` and its companions, which a script calls even where it needs no cluster."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import Any


def init(address: str | None = None, **options: Any) -> Any:
    """Calls `ray.init`. Without Ray, it says that the workers will be local processes, unless more was asked for."""
    if importlib.util.find_spec("ray") is not None:
        import ray

        return ray.init(address, **options)
    if (address or os.environ.get("RAY_ADDRESS") or "local") != "local" or options.get("runtime_env"):
        raise ModuleNotFoundError(
            "trainwire.init() was given a cluster or a runtime_env, but Ray is not installed. "
            "Install trainwire's `ray` extra.",
            name="ray",
        )
    print("trainwire: Ray is not installed, so init() does nothing, and workers are local processes", file=sys.stderr)
    return None


def is_initialized() -> bool:
    """Whether this process is connected to Ray."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized())


def shutdown(**options: Any) -> None:
    """Calls `ray.shutdown`, if Ray is in use."""
    if ray := sys.modules.get("ray"):
        ray.shutdown(**options)
