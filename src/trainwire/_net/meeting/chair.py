"""Rank 0's side of a meeting."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence

from trainwire._net import messages
from trainwire._net.explain import codes
from trainwire._net.meeting.channel import Aborted, Conclusion, Frame, HostError, Join, Welcome, probe_secret
from trainwire._net.meeting.lobby import Lobby, tell
from trainwire._net.meeting.terms import MeetingError, Notify, Terms, failure
from trainwire._net.probe.background import BackgroundLoop
from trainwire._net.probe.prober import Prober
from trainwire._net.report import parse_ip
from trainwire._net.survey import REPLY_DEADLINE_S


@contextlib.contextmanager
def convene(terms: Terms, notify: Notify) -> Iterator[Chair]:
    """Yields once all members are in. A MeetingError, from here or from the block, reaches them all."""
    seed, lobby = os.urandom(32), Lobby(terms, notify)
    with (
        contextlib.closing(BackgroundLoop()) as loop,
        contextlib.closing(Prober(probe_secret(terms.secret, seed))) as prober,
    ):
        try:
            if terms.size > 1:
                loop.run(lobby.fill())
            loop.run(lobby.tell_all(Welcome(seed)))
            yield Chair(terms, lobby, loop, prober)
        except MeetingError as error:
            loop.run(lobby.tell_all(Aborted(error.finding)))
            raise
        finally:
            for member in lobby.members.values():
                member.channel.sock.close()


class Chair:
    """A `Cluster` for the survey, in which the lowest rank on each machine stands for it."""

    def __init__(self, terms: Terms, lobby: Lobby, loop: BackgroundLoop, prober: Prober) -> None:
        self._terms = terms
        self._members = lobby.members
        self._loop = loop
        self._prober = prober
        self.joins: list[Join] = [lobby.own, *(lobby.members[rank].join for rank in range(1, terms.size))]
        leaders: dict[str, int] = {}
        for rank, join in enumerate(self.joins):
            leaders.setdefault(join.machine, rank)
        self._leaders = list(leaders.values())
        hosts = {machine: index for index, machine in enumerate(leaders)}
        self.host_of_rank = [hosts[join.machine] for join in self.joins]

        elsewhere = [self.joins[rank].sees_chair_as for rank in self._leaders[1:]]
        known_as = [*elsewhere[:1], *(self._members[rank].channel.peer_ip for rank in self._leaders[1:])] or [""]
        self.contacts = [(_valid_ip(ip), (terms.chair[1],)) for ip in known_as]

    def exchange(self, requests: Mapping[int, messages.Request]) -> Mapping[int, messages.Reply]:
        async def ask_all() -> list[messages.Reply]:
            return await asyncio.gather(
                *(self._ask(self._leaders[host], request) for host, request in requests.items())
            )

        return dict(zip(requests, self._loop.run(ask_all()), strict=True))

    def conclude(self, payloads: Sequence[bytes]) -> bytes:
        """Sends each rank its payload, and returns rank 0's."""

        async def send_all() -> None:
            members = self._members.items()
            await asyncio.gather(*(tell(member.channel, Conclusion(payloads[rank])) for rank, member in members))

        self._loop.run(send_all())
        return payloads[0]

    async def _ask(self, rank: int, request: messages.Request) -> messages.Reply:
        try:
            if rank == 0:
                frame: Frame = await asyncio.to_thread(self._prober.handle, request)
            else:
                await self._members[rank].channel.send(request)
                frame = await self._members[rank].channel.receive(REPLY_DEADLINE_S, large=True)
        except (OSError, ValueError) as error:
            frame = HostError(str(error))
        if isinstance(frame, messages.Reply):
            return frame
        raise failure(
            codes.HOST_MISSING,
            f"{self._terms.label(rank)} on {self.joins[rank].name} dropped out while the network was measured",
            f"{frame.text if isinstance(frame, HostError) else 'It answered out of turn'}.",
            "See that host's output, and start the job again.",
        )


def _valid_ip(text: str) -> str:
    try:
        return str(parse_ip(text))
    except ValueError:
        return ""
