"""The Ray actor that holds a host's agent, and carries its bytes."""

from __future__ import annotations

import os
import socket
from typing import Any

import ray

from trainwire._agent.agent import HostAgent
from trainwire._agent.worker.ray_link import variables_for_workers
from trainwire._link.channel import AgentLostError
from trainwire._run.config.variables import own_variables, with_offered

# Ray sets these for its own workers; a process that joins as a driver must not inherit them.
_WORKER_ONLY_VARIABLES = ("RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_NODE_ID", "SPT_NOENV")


class AgentActor:
    def __init__(self, secret: bytes, offered: dict[str, str]) -> None:
        runtime_env = ray.get_runtime_context().runtime_env
        environ = {name: value for name, value in os.environ.items() if name not in _WORKER_ONLY_VARIABLES}
        # Where nobody else set it, Ray has set it to 1 for this actor, which holds no CPU.
        if environ.get("OMP_NUM_THREADS") == "1" and "OMP_NUM_THREADS" not in runtime_env.get("env_vars", {}):
            del environ["OMP_NUM_THREADS"]
        self._own_variables = own_variables(environ)
        environ = with_offered(environ, offered) | variables_for_workers()
        self._server = HostAgent.start(secret, environ, "working_dir" in runtime_env)

    def describe(self) -> tuple[str, dict[str, str | None]]:
        return socket.gethostname(), self._own_variables

    def read(self, connection: int) -> bytes:
        return self._server.channel.read(connection)

    def write(self, connection: int, data: bytes) -> None:
        self._server.channel.write(connection, data)

    def stop(self) -> None:
        self._server.stop()


class ActorStream:
    """The driver's way to an actor's agent."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def read(self, connection: int) -> bytes:
        return bytes(_call(self._actor.read, connection))

    def write(self, connection: int, data: bytes) -> None:
        _call(self._actor.write, connection, data)


def _call(method: Any, *arguments: Any) -> Any:
    if not ray.is_initialized():  # or the call would start another Ray
        raise AgentLostError("was lost: Ray has been shut down.")
    try:
        return method.remote(*arguments).future().result()
    except ray.exceptions.ActorUnavailableError as error:
        raise ConnectionError(str(error)) from None
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        raise cause if isinstance(cause, ConnectionError | AgentLostError) else AgentLostError(explain(error)) from None


def explain(error: BaseException) -> str:
    """Why a call failed, as the end of a sentence that begins with the host's name."""
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in str(error):
        return f"ran out of memory, and Ray ended its workers.\n\n{error}"
    if "No module named 'trainwire'" in str(error):
        return "lacks trainwire. Install it on every node, or name it in the `pip` list of a runtime_env."
    if isinstance(error, ray.exceptions.RayTaskError):
        return f"failed: {error.cause}"
    if "missing too many heartbeats" in str(error):
        return (
            "was lost: it failed Ray's own health checks, and Ray has removed it from the cluster.\n\n"
            "If the host is up, run `ray start` on it again. To ride out longer outages, start the head with\n"
            "RAY_health_check_failure_threshold=20 in its environment; the default is 5."
        )
    return f"was lost.\n\n{error}"
