"""Dials a meeting place, and introduces this process."""

from __future__ import annotations

import asyncio
import errno
import hashlib
import os
import secrets
import socket

from trainwire._net.inventory import describe_host
from trainwire._net.meeting.channel import HANDSHAKE_S, Channel, Join, MismatchError, use_small_packets
from trainwire._net.meeting.terms import Place, Terms
from trainwire._net.names import resolve
from trainwire._net.probe import sockets
from trainwire._net.report import Settings, parse_ip

_LOOKUP_S = 3.0
_CONNECT_S = 2.5
_PROCESS = secrets.token_hex(8)


def process_id() -> str:
    return f"{_PROCESS}-{os.getpid()}"


def introduce(terms: Terms, sees_chair_as: str = "") -> Join:
    host = describe_host(Settings())
    # No one of these tells machines apart: clones share names, and containers share boot ids.
    machine = hashlib.sha256(repr((host.network_stack, host.name, host.addresses)).encode()).hexdigest()
    return Join(terms.size, terms.rank, host.name, machine, process_id(), sees_chair_as, terms.note)


async def call(place: Place, secret: bytes) -> Channel:
    """One attempt. The text of the ConnectionError says what happened."""
    name, port = place
    ips = await asyncio.to_thread(resolve, name, _LOOKUP_S)
    problem = f"the name {name} does not resolve here" if ips == () else f"the look-up of {name} gets no answer"
    for ip in ips or ():
        try:
            return await _call_address(ip, port, secret)
        except MismatchError:
            raise
        except (OSError, asyncio.TimeoutError) as error:
            problem = _word(error)
            if parse_ip(ip).is_loopback:
                problem += f"; {name} is this host itself" + ("" if name == ip else f" ({ip})")
    raise ConnectionError(problem)


async def _call_address(ip: str, port: int, secret: bytes) -> Channel:
    sock = use_small_packets(socket.socket(sockets.socket_family(ip)))
    try:
        sockets.prepare(sock)
        await asyncio.wait_for(sockets.connect(sock, ip, port), _CONNECT_S)
        if sock.getsockname() == sock.getpeername():  # TCP's self-connection, on a free ephemeral port
            raise ConnectionRefusedError(errno.ECONNREFUSED, "")
        channel = Channel(sock)
        try:
            await asyncio.wait_for(channel.authenticate(secret, as_caller=True), HANDSHAKE_S)
        except (ConnectionResetError, asyncio.TimeoutError):
            raise ConnectionError("something other than trainwire listens there") from None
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
