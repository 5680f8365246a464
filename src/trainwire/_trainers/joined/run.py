"""Decides whether this host leads, follows, or runs alone after all."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import socket
from collections.abc import Iterator

from trainwire._config.group import HostGroup
from trainwire._hosts.joined.wire import check_tls
from trainwire._hosts.local import this_machine
from trainwire._launchers.job import short_name
from trainwire._net.names import LOOKUP_S, resolve
from trainwire._net.probe import sockets
from trainwire._placement.model import Request
from trainwire._placement.plan import plan
from trainwire._storage.result import Result
from trainwire._supervisor.run import run_job
from trainwire._trainers.joined.command import HostCommand, SeparateRunsError
from trainwire._trainers.joined.following import follow
from trainwire._trainers.joined.leading import lead
from trainwire._trainers.platform import stay_alone
from trainwire._view.console import Console


def run_joined(command: HostCommand) -> Result:
    if not command.group.is_certain and not plan(Request.of(command.scaling), [this_machine(command.scaling.use_gpu)]):
        return run_joined(dataclasses.replace(command, group=dataclasses.replace(command.group, is_certain=True)))
    if command.group.secret:
        check_tls()
    with contextlib.closing(Console()) as console:
        if command.config.worker_runtime_env.keys() - {"env_vars"}:
            console.notify("warning: each host keeps the Python and the packages that its command has started with")
        try:
            with _listening(command) as (is_leader, listener):
                return lead(command, listener, console) if is_leader else follow(command, console)
        except SeparateRunsError as error:
            console.notify(f"warning: {error}, so this host runs alone. To insist on one run, set TRAINWIRE_SECRET.")
    assert command.job
    stay_alone()
    if command.group.workers and "workers" in command.inputs.left_open:
        return run_joined(dataclasses.replace(command, group=HostGroup("", workers=command.group.workers)))
    return run_job(command.job, command.scaling, command.config, command.inputs)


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
                if not group.is_asked_for:
                    raise SeparateRunsError(problem) from None
                raise ValueError(f"{problem}. Give all hosts another --master-port.") from None
    with listener or contextlib.nullcontext(), sockets.more_open_files() if listener else contextlib.nullcontext():
        yield group.size == 1 or listener is not None, listener


def _has_leaders_address(command: HostCommand) -> bool:
    """The name counts too, since a pod's own resolves only some time after its start."""
    address = command.group.address
    if short_name(address) == short_name(socket.gethostname()):
        return True
    return any(map(sockets.can_bind, resolve(address, LOOKUP_S) or ()))
