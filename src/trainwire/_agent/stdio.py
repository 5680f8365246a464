"""An agent that speaks over its standard input and output. It ends, with its workers, when that input does."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent import futures

import msgspec
import psutil
from msgspec.structs import replace

from trainwire._agent.agent import HostAgent
from trainwire._agent.protocol.requests import AgentSettings, HostFacts
from trainwire._agent.resources import usable_cpus, visible_gpus
from trainwire._agent.worker.slurm import stop_handing_down_ignored_signals
from trainwire._background import in_background
from trainwire._link.channel import AgentLostError
from trainwire._net.inventory import list_addresses, read_kernel_file
from trainwire._net.ports.build import fit_to_this_host
from trainwire._run.config import FailureConfig
from trainwire._run.config.variables import own_variables, with_offered

_LAST_WORDS_S = 1.0
_DISTRIBUTIONS = ("torch", "tensorflow", "jax", "xgboost", "lightgbm")


def main(shipped: Sequence[str]) -> None:
    """`shipped`: the folders that hold trainwire and its libraries."""
    stop_handing_down_ignored_signals()
    outgoing = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that a stray print cannot garble the stream
    fit_to_this_host()
    facts = describe_host(shipped)
    facts = replace(facts, machine=_identify_machine(facts), variables=own_variables(os.environ))
    outgoing.write(msgspec.json.encode({"facts": facts}) + b"\n")
    outgoing.flush()
    if not (line := _read_line()):
        return
    settings = msgspec.json.decode(line, type=AgentSettings)
    server = HostAgent.start(settings.secret, _environment(shipped, settings))

    saving: list[futures.Future[None]] = []

    def end() -> None:
        futures.wait(saving)
        server.stop()
        os._exit(0)

    def leave(*_: object) -> None:
        if not saving:
            saving.append(in_background(_let_workers_save))
            in_background(end)

    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:  # under Slurm, the driver decides what follows
        signal.signal(signal.SIGTERM, leave)

    def send() -> None:
        with contextlib.suppress(OSError, AgentLostError):
            while True:
                outgoing.write(server.channel.read(0))
                outgoing.flush()
        end()

    threading.Thread(target=send, daemon=True).start()
    with contextlib.suppress(OSError, AgentLostError):
        while select.select([0], [], [], settings.silence_limit_s)[0] and (data := os.read(0, 1 << 20)):
            server.channel.write(0, data)
    end()


def _let_workers_save() -> None:
    """A host that shuts down sends SIGTERM to every process, and ends the login before its workers have saved."""
    workers = [worker for fork_server in psutil.Process().children() for worker in fork_server.children()]
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            worker.terminate()
    psutil.wait_procs(workers, FailureConfig()._save_limit_s)
    time.sleep(_LAST_WORDS_S)


def describe_host(shipped: Sequence[str] = (), variables: Mapping[str, str] | None = None) -> HostFacts:
    versions = {"Python": ".".join(platform.python_version_tuple()[:2])}
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    login = os.environ.get("SSH_CONNECTION", "").split()
    reached_at = (login[2], int(login[3])) if len(login) == 4 else None
    memory, gpus = psutil.virtual_memory().total, visible_gpus(variables)
    return HostFacts(
        socket.gethostname(), usable_cpus(), memory, gpus, sys.executable, list(shipped), versions, reached_at
    )


def _identify_machine(facts: HostFacts) -> str:
    """Containers on one kernel differ in their namespaces, and machines from one snapshot in their addresses."""
    marks: list[object] = [facts.name, facts.gpus, read_kernel_file("/proc/sys/kernel/random/boot_id")]
    marks += sorted(address.ip for address in list_addresses())
    with contextlib.suppress(OSError):
        marks += [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("net", "pid")]
    return hashlib.sha256(repr(marks).encode()).hexdigest()


def _read_line() -> bytes:
    """Unbuffered, since the protocol follows at once."""
    line = bytearray()
    while (byte := os.read(0, 1)) not in (b"", b"\n"):
        line += byte
    return bytes(line)


def _environment(shipped: Sequence[str], settings: AgentSettings) -> dict[str, str]:
    """As if this Python's environment had been activated, so that the job's child processes find it too."""
    environ = with_offered(os.environ, settings.offered) | settings.variables
    for name, first in (("PATH", [os.path.dirname(sys.executable)]), ("PYTHONPATH", shipped)):
        environ[name] = os.pathsep.join(filter(None, [*first, environ.get(name)]))
    return environ
