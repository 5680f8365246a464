"""Rank 0 waits here until every member has arrived, and checks that they agree."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from trainwire._net.explain import codes
from trainwire._net.explain.words import listing, printable, ranks
from trainwire._net.meeting.calling import call, introduce, process_id
from trainwire._net.meeting.channel import (
    HANDSHAKE_S,
    Aborted,
    Channel,
    Frame,
    Join,
    MismatchError,
    Waiting,
    use_small_packets,
)
from trainwire._net.meeting.terms import MeetingError, Notify, Terms, failure
from trainwire._net.probe import sockets
from trainwire._net.probe.background import cancel
from trainwire._net.report import endpoint

_FIRST_NOTICE_S = 3.0
_NOTICE_EVERY_S = 20.0
# After a disagreement, long enough for hosts that started together to hear of it too.
_LINGER_S = 2.0


@dataclass(frozen=True)
class Member:
    join: Join
    channel: Channel

    def __str__(self) -> str:
        return printable(f"{self.join.name} ({self.channel.peer_ip})")


class Lobby:
    def __init__(self, terms: Terms, notify: Notify) -> None:
        self.members: dict[int, Member] = {}
        self.own = introduce(terms)
        self._terms = terms
        self._notify = notify
        self._changed = asyncio.Event()
        self._error: MeetingError | None = None
        self._turned_away: list[str] = []

    async def fill(self) -> None:
        """Raises MeetingError. The port is free again when it returns."""
        acceptor = sockets.Acceptor(self._answer, HANDSHAKE_S)
        acceptor.add(await self._listen())
        rival = asyncio.ensure_future(self._look_for_rival())
        try:
            await self._wait_for_all()
        finally:
            await cancel({rival, *acceptor.tasks})

    async def tell_all(self, frame: Frame) -> None:
        await asyncio.gather(*(tell(member.channel, frame) for member in self.members.values()))

    async def _listen(self) -> socket.socket:
        port = self._terms.chair[1]
        try:
            return use_small_packets(sockets.listen_everywhere(port))
        except OSError as error:
            in_use = error.errno == errno.EADDRINUSE
            cause = "Another program, or an earlier run of this job, holds it." if in_use else f"{error.strerror}."
            raise failure(
                codes.PORT_IN_USE,
                f"{self.own.name} cannot listen on port {port}",
                cause,
                f"Stop what holds it (ss -ltnp 'sport = :{port}' names it), or give every host another port.",
            ) from None

    async def _wait_for_all(self) -> None:
        started = time.monotonic()
        deadline, next_notice = started + self._terms.timeout_s, started + _FIRST_NOTICE_S
        while not self._error and (missing := self._missing()):
            if time.monotonic() >= deadline:
                raise self._never_came(missing)
            if time.monotonic() >= next_notice:
                next_notice += _NOTICE_EVERY_S
                text = f"waiting up to {deadline - time.monotonic():.0f} s for {ranks(missing)} to start"
                self._notify(text)
                await self.tell_all(Waiting(text))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), min(deadline, next_notice) - time.monotonic())
            self._changed.clear()
        if self._error:
            await self.tell_all(Aborted(self._error.finding))
            await asyncio.sleep(_LINGER_S)
            raise self._error

    def _missing(self) -> list[int]:
        if len(self.members) == self._terms.size - 1:  # only now is a check of every connection worth its cost
            self._forget_departed()
        return [rank for rank in range(1, self._terms.size) if rank not in self.members]

    def _forget_departed(self) -> None:
        for rank in [rank for rank, member in self.members.items() if member.channel.has_closed()]:
            self.members.pop(rank).channel.sock.close()

    async def _answer(self, sock: socket.socket, trust: Callable[[], None]) -> None:
        channel = Channel(sock)
        try:
            await channel.authenticate(self._terms.secret, as_caller=False)
        except MismatchError as error:
            if len(self._turned_away) < 4:
                self._turned_away.append(f"{channel.peer_ip} was turned away: it {error}")
                self._notify(self._turned_away[-1])
            return
        join = await channel.receive(HANDSHAKE_S)
        if not isinstance(join, Join) or join.process == process_id():
            return
        trust()
        member = Member(join, Channel(sock.dup()))  # the acceptor closes its own copy
        self._error = self._error or self._objection(member)
        self._changed.set()
        if self._error:
            with member.channel.sock:
                await tell(member.channel, Aborted(self._error.finding))
        else:
            self.members[join.rank] = member

    def _objection(self, member: Member) -> MeetingError | None:
        join, terms = member.join, self._terms
        if join.size != terms.size or not 0 <= join.rank < terms.size:
            return failure(
                codes.HOSTS_DISAGREE,
                f"{self.own.name} counts {terms.size} members, and {member} counts {join.size}",
                "They were given different sizes, or they are two jobs that use one port.",
                "Give every host the same size; or give each job a port of its own.",
            )
        if join.rank in self.members:
            self._forget_departed()
        if join.rank == 0 or join.rank in self.members:
            return failure(
                codes.HOSTS_DISAGREE,
                f"{self.members.get(join.rank, self.own.name)} and {member} both claim to be {terms.label(join.rank)}",
                "They were given the same number, or they belong to two jobs that use one port.",
                f"Number the hosts from 0 to {terms.size - 1}; or give each job a port of its own.",
            )
        return None

    async def _look_for_rival(self) -> None:
        """The meeting place should lead here. If it leads to another rank 0, both would wait in vain."""
        while not self._error:
            await asyncio.sleep(0.5)
            with contextlib.suppress(OSError):
                channel = await call(self._terms.chair, self._terms.secret)
                with channel.sock:
                    await channel.send(self.own)
                    try:
                        frame = await channel.receive(HANDSHAKE_S)
                    except ConnectionResetError:
                        return  # it was this very process
                if isinstance(frame, Aborted):
                    self._error = MeetingError(frame.finding)
                    self._changed.set()

    def _never_came(self, missing: list[int]) -> MeetingError:
        terms = self._terms
        present = [f"{terms.label(rank)} on {member}" for rank, member in sorted(self.members.items())]
        return failure(
            codes.HOST_MISSING,
            f"{ranks(missing)} did not show up within {terms.timeout_s:g} s",
            f"It was not started, was given another address or port, or cannot reach {endpoint(*terms.chair)}.",
            "Run the same command on every host, each with its own rank. A host that cannot connect says why.",
            tried=(f"present: {listing([f'{terms.label(0)} on {self.own.name}', *present])}", *self._turned_away),
        )


async def tell(channel: Channel, frame: Frame) -> None:
    """For news that needs no answer, to a member that may have gone."""
    with contextlib.suppress(OSError, asyncio.TimeoutError):
        await asyncio.wait_for(channel.send(frame), HANDSHAKE_S)
