"""Finds the user's Ray cluster and connects to it, or says quickly why that cannot be done."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import socket
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from trainwire._errors import TrainingFailedError
from trainwire._net.names import resolve

_REACH_S = 5.0
_connecting = threading.RLock()  # trainers may start from several threads, and ray.init() must run once
_is_own_connection = False


def ray_is_connected() -> bool:
    with _connecting:
        ray = sys.modules.get("ray")
        return bool(ray and ray.is_initialized())


def user_has_connected() -> bool:
    return ray_is_connected() and not _is_own_connection


def ray_is_private() -> bool:
    """Whether this process has started a Ray of one node for itself, as making a dataset does."""
    with contextlib.suppress(AttributeError, KeyError):  # the names are private
        return ray_is_connected() and bool(sys.modules["ray"]._private.worker._global_node.is_head())
    return False


def ray_is_installed() -> bool:
    return importlib.util.find_spec("ray") is not None


def address_of_last_start() -> str | None:
    """What `ray start` left for `ray.init()` to find. It is read here, since importing Ray to ask takes a second."""
    temporary = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    file = Path(os.environ.get("RAY_TMPDIR", temporary), "ray", "ray_current_cluster")
    try:
        return file.read_text(errors="replace").strip() or None
    except OSError:
        return None


def users_of_ray_here() -> set[int]:
    """A driver needs a Ray node on its own host. The address file outlives one that crashed."""
    found = (process.info for process in psutil.process_iter(["cmdline", "uids"]))
    return {
        one["uids"].real
        for one in found
        if one["uids"] and one["cmdline"] and "raylet" in os.path.basename(one["cmdline"][0])
    }


def require_ray(because: str) -> None:
    if not ray_is_installed():
        raise ValueError(f"{because}, but Ray is not installed. Install trainwire's `ray` extra.")


def connect_to_ray(address: str | None = None) -> None:
    global _is_own_connection
    with _connecting:
        if not ray_is_connected():
            _connect(address or os.environ.get("RAY_ADDRESS") or "auto")
            _is_own_connection = True


def _connect(address: str) -> None:
    if address != "auto":
        _check_reachable(address)
    elif (last := address_of_last_start()) and not users_of_ray_here():
        _check_reachable(last)  # the only address that Ray would try
    import ray

    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise TrainingFailedError(f"Cannot connect to Ray at {address!r}: {error}") from None


def _check_reachable(address: str) -> None:
    # Ray itself retries a dead address for many minutes.
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        return  # Ray has the last word on its own syntax
    if parts.scheme in ("http", "https"):
        raise TrainingFailedError(f"{address} is Ray's dashboard. Give the head as HOST:6379, or use `ray job submit`.")
    if not host or not port:
        return
    problem = "its name does not resolve"
    for ip in resolve(host, _REACH_S) or ():
        try:
            socket.create_connection((ip, port), _REACH_S).close()
            return
        except OSError as error:
            problem = error.strerror or "no answer"
    raise TrainingFailedError(f"Cannot connect to Ray at {address}: {problem}. Has `ray start --head` been run there?")
