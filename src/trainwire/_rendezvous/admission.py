"""Rank 0 waits here until every member has arrived, and checks that they agree."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainwire._hosts.launchers.job import ANY_RANK, JobSpec, Notify, RendezvousError, failure
from trainwire._net.explain import codes
from trainwire._net.explain.words import listing, printable
from trainwire._net.probe import sockets
from trainwire._net.probe.sockets import cancel
from trainwire._rendezvous.calling import call, introduce, process_id
from trainwire._rendezvous.channel import HANDSHAKE_S, Aborted, Channel, Frame, Join, MismatchError, Waiting

FIRST_NOTICE_S = 3.0
NOTICE_EVERY_S = 20.0
_LAST_CALL_S = 30.0  # torchrun's own
_REACH_OUT_EVERY_S = 0.5
# After a disagreement, long enough for hosts that started together to hear of it too.
_LINGER_S = 2.0
_OWN_PORTS = "give each job a port of its own"


@dataclass(frozen=True)
class Member:
    join: Join
    channel: Channel

    def __str__(self) -> str:
        return printable(f"{self.join.name} ({self.channel.peer_ip})")


class Admission:
    def __init__(self, terms: JobSpec, notify: Notify) -> None:
        self.members: dict[int, Member] = {}
        self.own = introduce(terms)
        self._terms = terms
        self._notify = notify
        self._changed = asyncio.Event()
        self._error: RendezvousError | None = None
        self._turned_away: list[str] = []
        self._introducing = 0  # callers between the handshake and their Join

    async def fill(self, listener: socket.socket) -> None:
        """Raises RendezvousError. The port is free again when it returns."""
        terms = self._terms
        acceptor = sockets.Acceptor(self._answer, HANDSHAKE_S)
        acceptor.add(listener)
        places = [(terms.leader_hosts, terms.port), *(((seat.host,), seat.port) for seat in terms.seats[1:])]
        calls = [asyncio.ensure_future(self._reach_out(rank, *place)) for rank, place in enumerate(places)]
        try:
            await self._wait_for_all()
        finally:
            await cancel({*calls, *acceptor.tasks})

    async def tell_all(self, frame: Frame) -> None:
        await asyncio.gather(*(tell(member.channel, frame) for member in self.members.values()))

    async def _wait_for_all(self) -> None:
        terms, started = self._terms, time.monotonic()
        deadline, next_notice = started + terms.timeout_s, started + FIRST_NOTICE_S
        while not self._error and (missing := self._missing()):
            has_enough = 0 < terms.enough <= terms.size - len(missing)
            if has_enough:
                deadline = min(deadline, time.monotonic() + _LAST_CALL_S)
            if time.monotonic() >= deadline:
                if has_enough:
                    return
                raise self._never_came(missing)
            if time.monotonic() >= next_notice:
                advice = terms.advice(missing) if next_notice < started + NOTICE_EVERY_S else []
                next_notice += NOTICE_EVERY_S
                text = f"waiting up to {deadline - time.monotonic():.0f} s more for {terms.label(*missing)} to start"
                self._notify("\n  ".join([text, *advice]))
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
            await channel.authenticate(self._terms, as_caller=False)
        except MismatchError as error:
            self._note_turned_away(f"{channel.peer_ip} was turned away: it {error}")
            return
        # Without a secret anyone gets this far. All members may be here at once, and the rest are limited as strangers.
        self._introducing += 1
        if self._introducing < self._terms.size:
            trust()
        try:
            await self._admit(channel)
        finally:
            self._introducing -= 1

    async def _reach_out(self, rank: int, hosts: Sequence[str], port: int) -> None:
        """Finds a member that cannot find us. Rank 0's own place should lead here, and not to a rival."""
        while not self._error:
            await asyncio.sleep(_REACH_OUT_EVERY_S)
            if rank in self.members:
                continue
            with contextlib.suppress(OSError):
                channel = await call(hosts, port, self._terms)
                with channel.sock:
                    if not channel.peer_is_leader:
                        await self._admit(channel)
                        continue
                    await channel.send(self.own)
                    answer = await channel.receive(HANDSHAKE_S)
                if isinstance(answer, Aborted):
                    self._error = RendezvousError(answer.finding)
                    self._changed.set()

    async def _admit(self, channel: Channel) -> None:
        """The caller closes `channel`; a member keeps a copy."""
        join, terms = await channel.receive(HANDSHAKE_S), self._terms
        if not isinstance(join, Join) or join.process == process_id():
            return
        visitor = Member(join, channel)
        if join.job != terms.job:
            self._note_turned_away(f"{visitor} was turned away: it belongs to another job")
            headline = f"another job ({terms.job or 'unnamed'}, not {join.job or 'unnamed'}) meets at {terms.place}"
            refusal = failure(codes.HOSTS_DISAGREE, headline, "Two jobs use one port.", f"{_OWN_PORTS.capitalize()}.")
            await tell(channel, Aborted(refusal.finding))
            return
        self._error = self._error or self._objection(visitor)
        self._changed.set()
        if self._error:
            await tell(channel, Aborted(self._error.finding))
            return
        free = (rank for rank in itertools.count(1) if rank not in self.members)
        if (rank := next(free) if join.rank == ANY_RANK else join.rank) < terms.size:
            self.members[rank] = Member(join, Channel(channel.sock.dup()))

    def _note_turned_away(self, text: str) -> None:
        if len(self._turned_away) < 4:
            self._turned_away.append(text)
            self._notify(text)

    def _objection(self, member: Member) -> RendezvousError | None:
        join, terms = member.join, self._terms
        if join.size != terms.size or not ANY_RANK <= join.rank < terms.size:
            return failure(
                codes.HOSTS_DISAGREE,
                f"{self.own.name} counts {terms.size} members in the job, and {member} counts {join.size}",
                "They were given different sizes or lists, or they are two jobs that use one port.",
                f"Give every host the same; or {_OWN_PORTS}.",
            )
        if join.rank in self.members:
            self._forget_departed()
        if join.rank == 0 or join.rank in self.members:
            return failure(
                codes.HOSTS_DISAGREE,
                f"{self.members.get(join.rank, self.own.name)} and {member} both claim to be {terms.label(join.rank)}",
                "They were given the same number, or they belong to two jobs that use one port.",
                f"Give each its own number, from 0; or {_OWN_PORTS}.",
            )
        return None

    def _never_came(self, missing: list[int]) -> RendezvousError:
        terms = self._terms
        present = [f"{terms.label(rank)} on {member}" for rank, member in sorted(self.members.items())]
        return failure(
            codes.HOST_MISSING,
            f"{terms.label(*missing)} did not show up within {terms.timeout_s:g} s",
            f"It was not started, was given another address or port, or cannot reach {terms.place}.",
            *terms.advice(missing),
            "If it was started, its own output says why it cannot connect.",
            tried=(f"present: {listing([f'{terms.label(0)} on {self.own.name}', *present])}", *self._turned_away),
        )


async def tell(channel: Channel, frame: Frame) -> None:
    """For news that needs no answer, to a member that may have gone."""
    with contextlib.suppress(OSError, asyncio.TimeoutError):
        await asyncio.wait_for(channel.send(frame), HANDSHAKE_S)
