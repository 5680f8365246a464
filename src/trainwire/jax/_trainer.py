"""The JAX trainer, and JAX's part in a run."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import sys
from dataclasses import dataclass

from trainwire._agent.worker.forking import import_for_workers
from trainwire._agent.worker.specs import START_TIMEOUT_S, Framework, WorkerSpec
from trainwire._boot._trainwire_hooks import pin_frameworks
from trainwire._net.probe.sockets import reserve_ports
from trainwire._net.report import Backend, endpoint
from trainwire._supervisor.trainer import Trainer

_PEER_ERRORS = re.compile(
    r"Gloo .*(Connection (closed|reset) by peer|Broken pipe|Read error|Socket closed)"
    r"|another task died|Coordination\w*(Service| service)|remote process exited",
    re.DOTALL,
)
_held: list[socket.socket] = []


class JaxTrainer(Trainer):
    """Runs a function on each of several workers, after `jax.distributed.initialize`.

    The function takes no argument, or one: `train_loop_config`.
    """

    def _framework(self) -> Framework:
        return Jax()


def preload() -> bool:
    return import_for_workers(["jax"])


@dataclass(frozen=True)
class JaxScript(Framework):
    """The script calls `jax.distributed.initialize` itself, and may set variables that JAX's import reads."""

    has_store = True  # its port goes to JAX's coordinator

    def needed_module(self) -> str:
        return "jax"

    def backend(self, use_gpu: bool, shares_gpu: bool) -> Backend:
        return "nccl" if use_gpu else "gloo"

    def prepare(self, spec: WorkerSpec, store_fd: int | None) -> None:
        if store_fd is not None:
            _leave_to_coordinator(store_fd, spec.store_port)
        if spec.gpus:
            os.environ["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, spec.gpus))
        pin_frameworks()

    def blames_peer(self, error: BaseException) -> bool:
        return isinstance(error, RuntimeError | ValueError) and _PEER_ERRORS.search(str(error)) is not None


class Jax(JaxScript):
    """For a training function, whose workers are connected for it."""

    preload = __name__

    def prepare(self, spec: WorkerSpec, store_fd: int | None) -> None:
        super().prepare(spec, store_fd)
        _initialize(spec)  # JAX refuses this once an import has made an array

    def connect(self, spec: WorkerSpec, store_fd: int | None) -> None:
        if spec.gpus:
            import jax

            if jax.default_backend() == "cpu":
                raise RuntimeError(f"use_gpu=True, but JAX {jax.__version__} finds no GPU on this host.")


def _leave_to_coordinator(store_fd: int, port: int) -> None:
    """It must bind the port itself, which a script may do minutes from now."""
    with socket.socket(fileno=store_fd) as listener, contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)  # frees the port even while the agent still has its copy
        if sys.platform == "linux":  # elsewhere a server cannot bind a port that is held
            _held.extend(reserve_ports(1, (port, port)))


def _initialize(spec: WorkerSpec) -> None:
    import jax

    if not spec.gpus and not os.environ.get("JAX_PLATFORMS"):
        jax.config.update("jax_platforms", "cpu")  # it would otherwise take most of every GPU's memory
    coordinator, on_termination = endpoint(spec.store_ip, spec.store_port), signal.getsignal(signal.SIGTERM)
    jax.distributed.initialize(
        coordinator,
        spec.world_size,
        spec.rank,
        cluster_detection_method="deactivate",
        initialization_timeout=int(START_TIMEOUT_S),
        coordinator_bind_address=coordinator,
    )
    signal.signal(signal.SIGTERM, on_termination)  # JAX has put in a handler that swallows it
