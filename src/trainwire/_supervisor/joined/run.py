"""Decides whether this host leads or follows."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from collections.abc import Iterator

from trainwire._hosts.launchers.job import short_name
from trainwire._link.connection import check_tls
from trainwire._net.names import LOOKUP_S, resolve
from trainwire._net.probe import sockets
from trainwire._run.storage.result import Result
from trainwire._run.view.console import Console
from trainwire._supervisor.joined.command import HostCommand
from trainwire._supervisor.joined.following import follow
from trainwire._supervisor.joined.leading import lead


def run_joined(command: HostCommand) -> Result:
    if command.group.secret:
        check_tls()
    with contextlib.closing(Console()) as console:
        if command.config.worker_runtime_env.keys() - {"env_vars"}:
            console.notify("warning: each host keeps the Python and the packages that its command has started with")
        with _listening(command) as (is_leader, listener):
            return lead(command, listener, console) if is_leader else follow(command, console)


@contextlib.contextmanager
def _listening(command: HostCommand) -> Iterator[tuple[bool, socket.socket | None]]:
    """Of hosts without a rank, the first to listen at the leader's address leads."""
    group, listener = command.group, None
    if group.size > 1 and (group.rank == 0 or (group.rank is None and _has_leaders_address(command))):
        try:
            listener = sockets.listen_everywhere(group.port)
        except OSError as error:
            if group.rank == 0 or error.errno != errno.EADDRINUSE:
                problem = f"cannot listen on port {group.port} for the other hosts: {os.strerror(error.errno or 0)}"
                raise ValueError(f"{problem}. Give all hosts another --master-port.") from None
    with listener or contextlib.nullcontext(), sockets.more_open_files() if listener else contextlib.nullcontext():
        yield group.size == 1 or listener is not None, listener


def _has_leaders_address(command: HostCommand) -> bool:
    """The name counts too, since a pod's own resolves only some time after its start."""
    address = command.group.address
    if short_name(address) == short_name(socket.gethostname()):
        return True
    return any(map(sockets.can_bind, resolve(address, LOOKUP_S) or ()))
