"""The side of a meeting of every rank but 0."""

from __future__ import annotations

import asyncio
import contextlib
import time

from trainwire._net import messages
from trainwire._net.explain import codes
from trainwire._net.explain.words import printable
from trainwire._net.meeting.calling import call, introduce
from trainwire._net.meeting.channel import (
    Aborted,
    Channel,
    Conclusion,
    HostError,
    MismatchError,
    Waiting,
    Welcome,
    probe_secret,
)
from trainwire._net.meeting.terms import MeetingError, Notify, Terms, failure
from trainwire._net.probe.background import BackgroundLoop
from trainwire._net.probe.prober import Prober
from trainwire._net.report import endpoint
from trainwire._net.survey import REPLY_DEADLINE_S

_FIRST_NOTICE_S = 3.0
_NOTICE_EVERY_S = 20.0
_SILENCE_S = 3 * REPLY_DEADLINE_S


def attend(terms: Terms, notify: Notify) -> bytes:
    """Takes part until the chair concludes, and returns its payload. Raises MeetingError."""
    with contextlib.closing(BackgroundLoop()) as loop:
        channel = loop.run(_find_chair(terms, notify))
        try:
            return _take_part(terms, loop, channel, notify)
        except OSError as error:
            raise failure(
                codes.HOST_MISSING,
                f"{terms.label(0)} at {endpoint(*terms.chair)} left before the network was measured",
                f"The connection to it ended: {error}.",
                "See that host's output, and start the job again.",
            ) from None
        finally:
            channel.sock.close()


async def _find_chair(terms: Terms, notify: Notify) -> Channel:
    started, where = time.monotonic(), f"{terms.label(0)} at {endpoint(*terms.chair)}"
    next_notice = _FIRST_NOTICE_S
    while True:
        try:
            return await call(terms.chair, terms.secret)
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
        if waited >= terms.timeout_s:
            raise failure(
                codes.HOST_MISSING,
                f"{terms.label(0)} did not show up within {terms.timeout_s:g} s",
                "It was not started, or this host cannot reach it at that address and port.",
                f"Start it, give every host an address of it that they can reach, and open TCP port {terms.chair[1]}.",
                tried=(f"{endpoint(*terms.chair)}: {problem}",),
            )
        if waited >= next_notice:
            next_notice = waited + _NOTICE_EVERY_S
            notify(f"waiting up to {terms.timeout_s - waited:.0f} s for {where} ({problem})")
        await asyncio.sleep(min(0.01 + waited / 20, 0.5))


def _take_part(terms: Terms, loop: BackgroundLoop, channel: Channel, notify: Notify) -> bytes:
    loop.run(channel.send(introduce(terms, channel.peer_ip)))
    with contextlib.ExitStack() as cleanup:
        prober = None
        while True:
            frame = loop.run(channel.receive(_SILENCE_S, large=True))
            if isinstance(frame, Conclusion):
                return frame.payload
            if isinstance(frame, Aborted):
                raise MeetingError(frame.finding)
            if isinstance(frame, Waiting):
                notify(printable(frame.text))
            elif isinstance(frame, Welcome):
                prober = cleanup.enter_context(contextlib.closing(Prober(probe_secret(terms.secret, frame.seed))))
            elif isinstance(frame, messages.Request) and prober:
                loop.run(channel.send(_handle(prober, frame)))
            else:
                raise ConnectionError("it spoke out of turn")


def _handle(prober: Prober, request: messages.Request) -> messages.Reply | HostError:
    try:
        return prober.handle(request)
    except (OSError, ValueError) as error:
        return HostError(str(error))
