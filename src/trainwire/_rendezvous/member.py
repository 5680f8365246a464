"""The side of a rendezvous of every rank but 0."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable

from trainwire._agent.check import start_check
from trainwire._hosts.launchers.job import (
    AlreadyRunningError,
    JobSpec,
    LeaderIsHereError,
    Notify,
    RendezvousError,
    failure,
)
from trainwire._net import messages
from trainwire._net.explain import codes
from trainwire._net.explain.words import printable
from trainwire._net.probe import sockets
from trainwire._net.probe.prober import Prober
from trainwire._net.probe.sockets import BackgroundLoop, cancel
from trainwire._net.settings import read_settings
from trainwire._net.survey import REPLY_DEADLINE_S
from trainwire._rendezvous.admission import FIRST_NOTICE_S, NOTICE_EVERY_S
from trainwire._rendezvous.calling import OCCUPIED, call, introduce, listen_for_calls
from trainwire._rendezvous.channel import (
    HANDSHAKE_S,
    Aborted,
    Channel,
    Conclusion,
    HostError,
    MismatchError,
    Waiting,
    Welcome,
    probe_secret,
)
from trainwire._rendezvous.kept import KeptOpen

_SILENCE_S = 3 * REPLY_DEADLINE_S


def attend(terms: JobSpec, notify: Notify, may_be_leader: bool = False, kept: KeptOpen | None = None) -> bytes:
    """Takes part until the leader concludes, and returns its payload. Raises RendezvousError.

    `may_be_leader`: behind NAT, a host learns that the rendezvous is its own only from who calls it.
    """
    with contextlib.closing(BackgroundLoop()) as loop:
        channel = loop.run(_find_leader(terms, notify, may_be_leader))
        try:
            return _take_part(terms, loop, channel, notify, kept)
        except OSError as error:
            raise failure(
                codes.HOST_MISSING,
                f"{terms.label(0)} at {terms.place} left before the network was measured",
                f"The connection to it ended: {error}.",
                "See that host's output, and start the job again.",
            ) from None
        finally:
            channel.sock.close()


async def _find_leader(terms: JobSpec, notify: Notify, may_be_leader: bool) -> Channel:
    """Dials the leader. With a seat, also lets the leader dial in, for when its name is wrong here."""
    found: asyncio.Future[Channel] = asyncio.get_running_loop().create_future()

    async def answer(sock: socket.socket, trust: Callable[[], None]) -> None:
        channel = Channel(sock)
        await channel.authenticate(terms, as_caller=False)
        if channel.peer_is_leader and not found.done():
            found.set_result(Channel(sock.dup()))
        elif may_be_leader and not found.done():
            found.set_exception(LeaderIsHereError())

    acceptor = sockets.Acceptor(answer, HANDSHAKE_S)
    if terms.seats:
        acceptor.add(listen_for_calls(terms.seats[terms.rank].port))
    elif may_be_leader:
        with contextlib.suppress(RendezvousError):  # another process of this host listens there
            acceptor.add(listen_for_calls(terms.port))
    dialling = asyncio.ensure_future(_dial_leader(terms, notify))
    try:
        await asyncio.wait([found, dialling], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel({dialling, *acceptor.tasks})
    if found.done() and not dialling.cancelled() and not dialling.exception():
        dialling.result().sock.close()
    return found.result() if found.done() else dialling.result()


async def _dial_leader(terms: JobSpec, notify: Notify) -> Channel:
    started, where = time.monotonic(), f"{terms.label(0)} at {terms.place}"
    next_notice = FIRST_NOTICE_S
    while True:
        try:
            return await call(terms.leader_hosts, terms.port, terms)
        except MismatchError as error:
            raise failure(
                codes.HOSTS_DISAGREE,
                f"{where} {error}",
                "The hosts are set up differently, or another job uses that port.",
                "Make it the same on every host; or give each job a port of its own.",
            ) from None
        except OSError as error:
            problem = str(error)
        waited = time.monotonic() - started
        if terms.enough and problem.startswith(OCCUPIED) and waited >= FIRST_NOTICE_S:
            raise AlreadyRunningError
        if waited >= terms.timeout_s:
            low, high = read_settings(os.environ, terms.given).ports or (0, 0)
            ports = f"ports {low}-{high}" if low <= terms.port <= high else f"port {terms.port}"
            raise failure(
                codes.HOST_MISSING,
                f"{terms.label(0)} did not show up within {terms.timeout_s:g} s",
                "It was not started, or this host cannot reach it at that address and port.",
                *terms.advice([0]),
                f"If it was started, give this host an address of it that works, and open TCP {ports}.",
                tried=(f"{terms.place}: {problem}",),
            )
        if waited >= next_notice:
            advice = terms.advice([0]) if next_notice == FIRST_NOTICE_S else []
            next_notice = waited + NOTICE_EVERY_S
            notify(
                "\n  ".join([f"waiting up to {terms.timeout_s - waited:.0f} s more for {where} ({problem})", *advice])
            )
        await asyncio.sleep(min(0.01 + waited / 20, 0.5))


def _take_part(terms: JobSpec, loop: BackgroundLoop, channel: Channel, notify: Notify, kept: KeptOpen | None) -> bytes:
    loop.run(channel.send(introduce(terms, channel.peer_ip)))
    with contextlib.ExitStack() as cleanup:
        prober = None
        while True:
            frame = loop.run(channel.receive(_SILENCE_S, large=True))
            if isinstance(frame, Conclusion):
                return frame.payload
            if isinstance(frame, Aborted):
                raise RendezvousError(frame.finding)
            if isinstance(frame, Waiting):
                notify(printable(frame.text))
            elif isinstance(frame, Welcome):
                secret = probe_secret(terms.secret, frame.seed)
                prober = Prober(secret, start_check=start_check if terms.may_check else None)
                cleanup.callback(prober.close)
                if kept:
                    kept.sockets, kept.prober = [channel.sock.dup()], prober
            elif isinstance(frame, messages.Request) and prober:
                loop.run(channel.send(_handle(terms, prober, frame)))
            else:
                raise ConnectionError("it spoke out of turn")


def _handle(terms: JobSpec, prober: Prober, request: messages.Request) -> messages.Reply | HostError:
    if isinstance(request, messages.Describe):
        # Every host has run its own command, so the leader's settings are only the leader's.
        request = messages.Describe({}, terms.given)
    try:
        return prober.handle(request)
    except (OSError, ValueError) as error:
        return HostError(str(error))
