"""Rank 0's side of a rendezvous."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from trainwire._agent.check import start_check
from trainwire._hosts.launchers.job import ANY_RANK, JobSpec, Notify, RendezvousError, failure
from trainwire._net import messages
from trainwire._net.explain import codes
from trainwire._net.probe.prober import Prober
from trainwire._net.probe.sockets import BackgroundLoop
from trainwire._net.report import parse_ip
from trainwire._net.survey import REPLY_DEADLINE_S, Contact
from trainwire._rendezvous.admission import Admission, Member, tell
from trainwire._rendezvous.calling import listen_for_calls
from trainwire._rendezvous.channel import Aborted, Conclusion, Frame, HostError, Welcome, probe_secret
from trainwire._rendezvous.kept import KeptOpen


@contextlib.contextmanager
def lead_rendezvous(terms: JobSpec, notify: Notify, listener: socket.socket | None = None) -> Iterator[Leader]:
    """Yields once all members are in. A RendezvousError, from here or from the block, reaches them all."""
    seed, admission = os.urandom(32), Admission(terms, notify)
    prober = Prober(probe_secret(terms.secret, seed), start_check=start_check if terms.may_check else None)
    with contextlib.closing(BackgroundLoop()) as loop, contextlib.closing(prober):
        try:
            if terms.size > 1:
                loop.run(admission.fill(listener or listen_for_calls(terms.port)))
            loop.run(admission.tell_all(Welcome(seed)))
            yield Leader(terms, admission, loop, prober)
        except RendezvousError as error:
            loop.run(admission.tell_all(Aborted(error.finding)))
            raise
        finally:
            for member in admission.members.values():
                member.channel.sock.close()


class Leader:
    """A `Cluster` for the survey, in which the lowest rank on each machine stands for it."""

    def __init__(self, terms: JobSpec, admission: Admission, loop: BackgroundLoop, prober: Prober) -> None:
        self._terms = terms
        self._members = dict(enumerate(_in_rank_order(admission), 1))
        self._loop = loop
        self._prober = prober
        self.joins = [admission.own, *(member.join for member in self._members.values())]
        hosts = {machine: index for index, machine in enumerate(dict.fromkeys(join.machine for join in self.joins))}
        self.host_of_rank = [hosts[join.machine] for join in self.joins]
        self.ranks_of_host: list[list[int]] = [[] for _ in hosts]
        for rank, host in enumerate(self.host_of_rank):
            self.ranks_of_host[host].append(rank)

        others = [self._members[ranks[0]] for ranks in self.ranks_of_host[1:]]
        known_as = [others[0].join.sees_leader_as if others else "", *(member.channel.peer_ip for member in others)]
        self.contacts = [Contact(_valid_ip(ip), (terms.port,)) for ip in known_as]
        dialled = dict.fromkeys(_valid_ip(member.join.sees_leader_as) for member in others)
        self.contacts[0] = replace(self.contacts[0], also_known_as=tuple(filter(None, list(dialled)[1:])))

    def exchange(self, requests: Mapping[int, messages.Request]) -> Mapping[int, messages.Reply]:
        async def ask_all() -> list[messages.Reply]:
            asks = (self._ask(self.ranks_of_host[host][0], request) for host, request in requests.items())
            return await asyncio.gather(*asks)

        return dict(zip(requests, self._loop.run(ask_all()), strict=True))

    def keep_open(self, kept: KeptOpen) -> None:
        kept.sockets = [self._members[ranks[0]].channel.sock.dup() for ranks in self.ranks_of_host[1:]]
        kept.prober = self._prober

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


def _in_rank_order(admission: Admission) -> list[Member]:
    """Ranks that are handed out run on through each host, as frameworks that compute them from LOCAL_RANK expect."""
    members = [member for _, member in sorted(admission.members.items())]
    if all(member.join.rank == ANY_RANK for member in members):
        members.sort(key=lambda member: (member.join.machine != admission.own.machine, member.join.machine))
    return members


def _valid_ip(text: str) -> str:
    try:
        return str(parse_ip(text))
    except ValueError:
        return ""
