"""The provider of hosts on which the user's own launcher has started a command, perhaps several times."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence

from trainwire._agent.protocol import events, requests
from trainwire._agent.protocol.client import AgentClient
from trainwire._hosts.joined.messages import CommandHello
from trainwire._hosts.joined.stream import MemberStream
from trainwire._hosts.launchers.job import ANY_RANK
from trainwire._hosts.placement import Cluster, Node, Resources
from trainwire._hosts.provider import Gpus, HostProvider
from trainwire._link.channel import Stream
from trainwire._net.explain.words import printable
from trainwire._net.report import parse_ip
from trainwire._net.survey import Contact

_LIMIT_BYTES = 256 << 20
_CONCLUDE_S = 10.0
_AT_ONCE = 32  # each client takes two threads
_OF_WORKERS = (
    events.Found,
    events.Heartbeat,
    events.Recorded,
    events.Observed,
    events.Logged,
    events.Exited,
    events.Unwatched,
)


class CommandClient(AgentClient):
    """It takes only what a `CommandAgent` says, which is plain data."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream, limit_bytes=_LIMIT_BYTES)
        self._kept: events.Heard = []

    def peek_events(self) -> events.Heard:
        self._kept = self.take_events()
        return self._kept

    def take_events(self) -> events.Heard:
        kept, self._kept = self._kept, []
        return kept + super().take_events()

    def check_event(self, rank: int | None, event: events.Event) -> events.Event:
        if isinstance(event, events.Usage | events.CommandEnded) and rank is None:
            return event
        is_bare = event == events.Returned(None) or (isinstance(event, events.Raised) and not event.exception)
        if rank is None or rank < 0 or not (is_bare or isinstance(event, _OF_WORKERS)):
            raise ValueError(type(event).__name__)
        return event


class CommandProvider(HostProvider):
    """The process with the lowest rank on each machine stands for it. A node's id is the machine's number."""

    carries_files = False

    def __init__(
        self, own: CommandHello, own_agent: Stream, members: Mapping[int, MemberStream[CommandHello]], port: int
    ) -> None:
        self._members = dict(enumerate(_in_rank_order(own, members), 1))
        self._own_agent = own_agent
        self.hellos = [own, *(member.hello for member in self._members.values())]
        machines = {machine: host for host, machine in enumerate(dict.fromkeys(one.machine for one in self.hellos))}
        self.host_of_rank = [machines[hello.machine] for hello in self.hellos]
        self.ranks_of_host: list[list[int]] = [[] for _ in machines]
        for rank, host in enumerate(self.host_of_rank):
            self.ranks_of_host[host].append(rank)
        self.clients = [CommandClient(self._stream_to(ranks[0])) for ranks in self.ranks_of_host]

        others = [self._members[ranks[0]] for ranks in self.ranks_of_host[1:]]
        dialled = list(dict.fromkeys(_valid_ip(member.hello.sees_leader_as) for member in others)) or [""]
        first = Contact(dialled[0], (port,), also_known_as=tuple(filter(None, dialled[1:])))
        self.contacts = [first, *(Contact(_valid_ip(member.ip), (port,)) for member in others)]

    def conclude(self, outcomes: Sequence[bytes]) -> None:
        """Returns once each rank has its own, or has gone."""
        lasting = {ranks[0]: client for ranks, client in zip(self.ranks_of_host, self.clients, strict=True)}
        for first in range(1, len(outcomes), _AT_ONCE):
            ranks = range(first, min(first + _AT_ONCE, len(outcomes)))
            clients = {rank: lasting.get(rank) or CommandClient(self._stream_to(rank)) for rank in ranks}
            calls = {rank: client.call(requests.Conclude(outcomes[rank])) for rank, client in clients.items()}
            deadline = time.monotonic() + _CONCLUDE_S
            for rank, call in calls.items():
                while not (call.done() or self._members[rank].loss) and time.monotonic() < deadline:
                    time.sleep(0.002)
                if rank not in lasting:
                    clients[rank].close()

    def look(self) -> Cluster:
        room = {"CPU": 1.0}
        names = [printable(self.hellos[ranks[0]].name) for ranks in self.ranks_of_host]
        nodes = (Node(str(host), name, room, room, contact=self.contacts[host]) for host, name in enumerate(names))
        return Cluster(tuple(nodes))

    def acquire(self, bundles: Mapping[str, Sequence[Resources]], seconds: float) -> dict[str, list[Gpus]] | None:
        return {node: [()] * len(wanted) for node, wanted in bundles.items()}

    def start_agent(self, node: str) -> Stream:
        return self._stream_to(self.ranks_of_host[int(node)][0])

    def connect(self, node: str, wake: Callable[[], None]) -> AgentClient:
        client = self.clients[int(node)]
        client.wake = wake
        return client

    def release(self, node: str) -> None:
        if member := self._members.get(self.ranks_of_host[int(node)][0]):
            member.end("has been let go.")

    def close(self) -> None:
        for client in self.clients:
            client.close()

    def _stream_to(self, rank: int) -> Stream:
        if not rank:
            return self._own_agent
        self._members[rank].is_in_use = True
        return self._members[rank]


def _in_rank_order(
    own: CommandHello, members: Mapping[int, MemberStream[CommandHello]]
) -> list[MemberStream[CommandHello]]:
    """Ranks that are handed out run on through each host, as frameworks that compute them from LOCAL_RANK expect."""
    ordered = [member for _, member in sorted(members.items())]
    if all(member.hello.rank == ANY_RANK for member in ordered):
        ordered.sort(key=lambda member: (member.hello.machine != own.machine, member.hello.machine))
    return ordered


def _valid_ip(text: str) -> str:
    try:
        return str(parse_ip(text))
    except ValueError:
        return ""
