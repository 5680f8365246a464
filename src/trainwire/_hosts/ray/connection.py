"""Finds the user's Ray cluster and connects to it, or says quickly why that cannot be."""

from __future__ import annotations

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


def ray_is_connected() -> bool:
    with _connecting:
        ray = sys.modules.get("ray")
        return bool(ray and ray.is_initialized())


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


def ray_runs_here() -> bool:
    """A driver needs a Ray node on its own host. The address file outlives one that crashed."""
    commands = (process.info["cmdline"] for process in psutil.process_iter(["cmdline"]))
    return any(command and "raylet" in os.path.basename(command[0]) for command in commands)


def require_ray(because: str) -> None:
    if not ray_is_installed():
        raise ValueError(f"{because}, but Ray is not installed. Install trainwire's `ray` extra.")


def connect_to_ray(address: str | None = None) -> None:
    with _connecting:
        if not ray_is_connected():
            _connect(address or os.environ.get("RAY_ADDRESS") or "auto")


def _connect(address: str) -> None:
    if address != "auto":
        _check_reachable(address)
    elif (last := address_of_last_start()) and not ray_runs_here():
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
