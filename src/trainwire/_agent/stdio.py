"""An agent that speaks over its standard input and output. It ends, with its workers, when that input does."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import select
import socket
import sys
import threading
from collections.abc import Sequence

import msgspec
import psutil

from trainwire._agent.resources import usable_cpus, visible_gpus
from trainwire._agent.server import AgentServer
from trainwire._ports.build import fit_to_this_host
from trainwire._protocol.channel import AgentLostError
from trainwire._protocol.login import AgentSettings, HostFacts
from trainwire._worker.slurm import stop_handing_down_ignored_signals

_DISTRIBUTIONS = ("torch", "tensorflow", "jax", "xgboost", "lightgbm")


def main(shipped: Sequence[str]) -> None:
    """`shipped`: the folders that hold trainwire and its libraries."""
    stop_handing_down_ignored_signals()
    outgoing = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that a stray print cannot garble the stream
    fit_to_this_host()
    outgoing.write(msgspec.json.encode({"facts": describe_host(shipped)}) + b"\n")
    outgoing.flush()
    if not (line := _read_line()):
        return
    settings = msgspec.json.decode(line, type=AgentSettings)
    server = AgentServer(settings.secret, _environment(shipped, settings.variables))

    def send() -> None:
        with contextlib.suppress(OSError, AgentLostError):
            while True:
                outgoing.write(server.channel.read(0))
                outgoing.flush()
        server.stop()
        os._exit(0)

    threading.Thread(target=send, daemon=True).start()
    with contextlib.suppress(OSError, AgentLostError):
        while select.select([0], [], [], settings.silence_limit_s)[0] and (data := os.read(0, 1 << 20)):
            server.channel.write(0, data)
    server.stop()
    os._exit(0)


def describe_host(shipped: Sequence[str] = ()) -> HostFacts:
    versions = {"Python": ".".join(platform.python_version_tuple()[:2])}
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    login = os.environ.get("SSH_CONNECTION", "").split()
    reached_at = (login[2], int(login[3])) if len(login) == 4 else None
    memory = psutil.virtual_memory().total
    return HostFacts(
        socket.gethostname(), usable_cpus(), memory, visible_gpus(), sys.executable, list(shipped), versions, reached_at
    )


def _read_line() -> bytes:
    """Unbuffered, since the protocol follows at once."""
    line = bytearray()
    while (byte := os.read(0, 1)) not in (b"", b"\n"):
        line += byte
    return bytes(line)


def _environment(shipped: Sequence[str], variables: dict[str, str]) -> dict[str, str]:
    """As if this Python's environment had been activated, so that the job's child processes find it too."""
    environ = {**os.environ, **variables}
    for name, first in (("PATH", [os.path.dirname(sys.executable)]), ("PYTHONPATH", shipped)):
        environ[name] = os.pathsep.join(filter(None, [*first, environ.get(name)]))
    return environ
