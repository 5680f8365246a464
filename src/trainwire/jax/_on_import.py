"""Pins JAX, and holds every use of its private names. It runs in the user's own Python: see `_trainwire_hooks`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import socket
import sys
import warnings
from typing import Any

_BESIDE_STORE = 98  # `connect()` meets at 97


def pin(jax: Any) -> None:
    if hasattr(jax, "distributed") and not getattr(jax.distributed, "_trainwire_pinned", False):
        jax.distributed._trainwire_pinned = True
        _pin_gloo()
        _complete_initialize(jax)


def _chosen_address() -> str:
    """Empty if there is none, or if the variable has been carried to another host."""
    ip = os.environ.get("TRAINWIRE_ADDRESS", "")
    try:
        if ip:
            socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET).close()
    except OSError:
        return ""
    return ip


def _pin_gloo() -> None:
    """JAX's collectives on CPUs listen where the host name resolves to, and no variable or setting changes that."""
    native: Any = getattr(sys.modules.get("jax._src.xla_bridge"), "_jax", None)
    real = getattr(native, "make_gloo_tcp_collectives", None)
    if real is None:
        warnings.warn("trainwire cannot give this JAX an address for its collectives on CPUs.", stacklevel=1)
        return

    def make_collectives(distributed_client: Any, hostname: str | None = None, interface: str | None = None) -> Any:
        if not hostname and not interface:
            hostname = _chosen_address() or None
        return real(distributed_client=distributed_client, hostname=hostname, interface=interface)

    native.make_gloo_tcp_collectives = make_collectives


def _complete_initialize(jax: Any) -> None:
    real = jax.distributed.initialize

    @functools.wraps(real)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(real).bind(*args, **kwargs).arguments
        if _chosen_address():
            given.update(_from_job(given))
            os.environ["grpc_proxy"] = ""  # noqa: SIM112 - keeps the coordinator off a proxy, and downloads on it
            with contextlib.suppress(AttributeError):
                jax.config.update("jax_check_proxy_envs", False)
        return real(**given)

    jax.distributed.initialize = initialize


def _from_job(given: dict[str, Any]) -> dict[str, Any]:
    """What the script left out. One that numbers its processes in its own way is left alone."""
    try:
        known: dict[str, Any] = {"num_processes": int(os.environ["WORLD_SIZE"]), "process_id": int(os.environ["RANK"])}
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    except (KeyError, ValueError):
        return {}
    if any(given.get(name) not in (None, number) for name, number in known.items()):
        return {}
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun's store holds the job's port
        port += _BESIDE_STORE if port < 65000 else -_BESIDE_STORE
    if given.get("coordinator_address") or os.environ.get("JAX_COORDINATOR_ADDRESS"):
        return known
    return {**known, "coordinator_address": f"[{host}]:{port}" if ":" in host else f"{host}:{port}"}
