"""Dials a rendezvous, listens at one, and introduces this process."""

from __future__ import annotations

import asyncio
import errno
import hashlib
import os
import secrets
import socket
from collections.abc import Sequence

from msgspec.structs import replace

from trainwire._hosts.launchers.job import JobSpec, RendezvousError
from trainwire._net.explain.confinement import port_in_use
from trainwire._net.inventory import describe_host
from trainwire._net.names import LOOKUP_S, resolve
from trainwire._net.probe import sockets
from trainwire._net.report import NetworkSettings, parse_ip
from trainwire._rendezvous.channel import HANDSHAKE_S, Channel, Join, MismatchError, use_small_packets
from trainwire._rendezvous.devices import describe_devices

OCCUPIED = "something other than trainwire listens there; has the job started already?"
_CONNECT_S = 2.5
_PROCESS = secrets.token_hex(8)


def process_id() -> str:
    return f"{_PROCESS}-{os.getpid()}"


def introduce(terms: JobSpec, sees_leader_as: str = "") -> Join:
    host = describe_host(NetworkSettings())
    # No one of these tells machines apart: clones share names, and containers share boot ids.
    # Link-local addresses come and go with containers.
    lasting = [address.ip for address in host.addresses if not parse_ip(address.ip).is_link_local]
    machine = hashlib.sha256(repr((host.network_stack, host.name, lasting)).encode()).hexdigest()
    devices = describe_devices(os.environ)
    return Join(
        terms.size, terms.rank, terms.job, host.name, machine, process_id(), sees_leader_as, terms.note, devices
    )


def listen_for_calls(port: int) -> socket.socket:
    try:
        return use_small_packets(sockets.listen_everywhere(port))
    except OSError as error:
        finding = port_in_use(socket.gethostname(), port)
        in_use = error.errno == errno.EADDRINUSE
        raise RendezvousError(finding if in_use else replace(finding, cause=f"{error.strerror}.")) from None


async def call(hosts: Sequence[str], port: int, terms: JobSpec) -> Channel:
    """One attempt at each address. The text of the ConnectionError says what happened."""
    problems = []
    for name in hosts:
        ips = await asyncio.to_thread(resolve, name, LOOKUP_S)
        if not ips:
            problems.append(f"the name {name} does not resolve" if ips == () else f"the look-up of {name} stalls")
        for ip in ips or ():
            try:
                return await _call_address(ip, port, terms)
            except MismatchError:
                raise
            except (OSError, asyncio.TimeoutError) as error:
                itself = f"; {name} leads to this host itself" if sockets.can_bind(ip) else ""
                problems.append(_word(error) + itself)
    raise ConnectionError(problems[0])


async def _call_address(ip: str, port: int, terms: JobSpec) -> Channel:
    sock = use_small_packets(socket.socket(sockets.socket_family(ip)))
    try:
        sockets.prepare(sock)
        # It stays open beside the job, and the port that the kernel picks for it may be one that the job binds.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        await asyncio.wait_for(sockets.connect(sock, ip, port), _CONNECT_S)
        if sock.getsockname() == sock.getpeername():  # TCP's self-connection, on a free ephemeral port
            raise ConnectionRefusedError(errno.ECONNREFUSED, "")
        channel = Channel(sock)
        try:
            await asyncio.wait_for(channel.authenticate(terms, as_caller=True), HANDSHAKE_S)
        except (ConnectionResetError, asyncio.TimeoutError):
            raise ConnectionError(OCCUPIED) from None
        if terms.rank != 0 and not channel.peer_is_leader:
            raise ConnectionError(f"a process answers there that is not {terms.label(0)} either")
        return channel
    except BaseException:
        sock.close()
        raise


def _word(error: BaseException) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "refused, so nothing listens there yet"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return str(error) or "no answer, so the host is down or a firewall drops that port"
