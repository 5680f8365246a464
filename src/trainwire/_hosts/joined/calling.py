"""Settles who listens at a rendezvous, and dials one."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from trainwire._background import Notify
from trainwire._hosts.launchers.job import ANY_RANK, Rendezvous, RendezvousError, short_name
from trainwire._link.connection import Connection, GreetingError, HandshakeError, use_small_packets
from trainwire._net.explain.confinement import port_in_use
from trainwire._net.names import LOOKUP_S, resolve
from trainwire._net.probe import sockets

ADMISSION_S = 10.0
FIRST_NOTICE_S = 3.0
NOTICE_EVERY_S = 30.0
_CONNECT_S = 2.5


def settle_role(rendezvous: Rendezvous, notify: Notify) -> tuple[Rendezvous, socket.socket | None]:
    """Rank 0 gets a listener. Where ranks are not given, the first process on the leader's own host becomes rank 0."""
    if rendezvous.size == 1:
        return replace(rendezvous, rank=0), None
    if rendezvous.rank != ANY_RANK:
        return rendezvous, None if rendezvous.rank else listen_for_calls(rendezvous.port)
    name, deadline = rendezvous.leader_hosts[0], time.monotonic() + rendezvous.timeout_s
    # The name counts too, since a pod's own resolves only some time after its start.
    ips = ("127.0.0.1",) if short_name(name) == short_name(socket.gethostname()) else resolve(name, LOOKUP_S)
    if not ips:
        notify(f"waiting up to {rendezvous.timeout_s:.0f} s for the name {name} to resolve")
    while not ips and time.monotonic() < deadline:
        time.sleep(1)
        ips = resolve(name, LOOKUP_S)
    if any(map(sockets.can_bind, ips or ())):
        with contextlib.suppress(RendezvousError):  # another process of this host has come first
            return replace(rendezvous, rank=0), listen_for_calls(rendezvous.port)
    return rendezvous if ips else replace(rendezvous, timeout_s=1.0), None


def listen_for_calls(port: int) -> socket.socket:
    try:
        return use_small_packets(sockets.listen_everywhere(port))
    except OSError as error:
        finding = port_in_use(socket.gethostname(), port)
        if error.errno != errno.EADDRINUSE:
            finding = msgspec.structs.replace(finding, cause=f"{error.strerror}.")
        raise RendezvousError(finding) from None


def call(hosts: Sequence[str], port: int, secret: bytes) -> Connection:
    """One try at each address. The error's text says what happened, and it is a refusal only if all refuse."""
    errors: list[OSError] = []
    for name in hosts:
        if not (ips := resolve(name, LOOKUP_S)):
            problem = f"the name {name} does not resolve" if ips == () else f"the look-up of {name} stalls"
            errors.append(ConnectionError(problem))
        for ip in ips or ():
            try:
                return Connection.dial(ip, port, secret, _CONNECT_S, ADMISSION_S, _prepare)
            except HandshakeError:
                raise
            except OSError as error:
                itself = f"; {name} leads to this host itself" if sockets.can_bind(ip) else ""
                errors.append(type(error)(describe(error) + itself))
    raise min(errors, key=lambda error: isinstance(error, ConnectionRefusedError))


def describe(error: OSError) -> str:
    if isinstance(error, GreetingError):
        return "something other than trainwire listens there; has the job started already?"
    if isinstance(error, ConnectionRefusedError):
        return "refused, so nothing listens there"
    if isinstance(error, TimeoutError):
        return "no answer, so the host is down or a firewall drops that port"
    return os.strerror(error.errno).lower() if error.errno else str(error)


def _prepare(sock: socket.socket) -> None:
    # It stays open beside the job, and the port that the kernel picks for it may be one that the job binds.
    use_small_packets(sock).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
