"""Connects to the user's Ray cluster, or says quickly why that cannot be."""

from __future__ import annotations

import importlib.util
import logging
import os
import socket
import sys
import threading
from urllib.parse import urlsplit

from trainwire._errors import TrainingFailedError
from trainwire._net.names import resolve

_REACH_S = 5.0
_connecting = threading.RLock()  # trainers may start from several threads, and ray.init() must run once


def ray_is_connected() -> bool:
    with _connecting:
        ray = sys.modules.get("ray")
        return bool(ray and ray.is_initialized())


def require_ray(because: str) -> None:
    if importlib.util.find_spec("ray") is None:
        raise ValueError(f"{because}, but Ray is not installed. Install trainwire's `ray` extra.")


def connect_to_ray(address: str | None = None) -> None:
    with _connecting:
        if not ray_is_connected():
            _connect(address or os.environ.get("RAY_ADDRESS") or "auto")


def _connect(address: str) -> None:
    _check_reachable(address)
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
