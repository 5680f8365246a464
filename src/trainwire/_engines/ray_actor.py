"""The Ray actor that holds a host's agent."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import ray

from trainwire._worker.agent import HostAgent
from trainwire._worker.ray_link import variables_for_workers

# Ray sets these for its own workers; a process that joins as a driver must not inherit them.
_WORKER_ONLY_VARIABLES = ("RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_NODE_ID", "SPT_NOENV")


class AgentActor:
    def __init__(self, secret: bytes, users_threads: str | None) -> None:
        runtime_env = ray.get_runtime_context().runtime_env
        environ = {name: value for name, value in os.environ.items() if name not in _WORKER_ONLY_VARIABLES}
        # Where nobody else set it, Ray has set it to 1 for this actor, which holds no CPU.
        if environ.get("OMP_NUM_THREADS") == "1" and "OMP_NUM_THREADS" not in runtime_env.get("env_vars", {}):
            del environ["OMP_NUM_THREADS"]
        if users_threads:
            environ.setdefault("OMP_NUM_THREADS", users_threads)
        self._agent = HostAgent(secret, environ | variables_for_workers(), "working_dir" in runtime_env)

    def call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return method(self._agent, *args, **kwargs)
