"""Host 0 itself, and the hosts that have joined it."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from trainwire._agent.protocol.client import AgentClient
from trainwire._agent.server import AgentServer
from trainwire._hosts.joined.agent import JoinedAgent, OwnSetup
from trainwire._hosts.joined.leader import Leader
from trainwire._hosts.joined.messages import RunHello
from trainwire._hosts.joined.stream import MemberStream
from trainwire._hosts.joined.untrusted import UntrustedClient
from trainwire._hosts.local import check_room_here
from trainwire._hosts.placement import Cluster, Node, Request, Resources, plan
from trainwire._hosts.provider import SOFTWARE_KEYS, EngineChoice, Gpus, HostProvider, gpus_for
from trainwire._hosts.remote.provider import Shares
from trainwire._link.channel import Stream
from trainwire._net.explain.words import printable
from trainwire._net.survey import Contact
from trainwire._run.config import RunConfig, ScalingConfig
from trainwire._run.config.checks import spell


class JoinedProvider(HostProvider):
    """A node's id is its host's rank. A host that is released ends its agent, and joins again."""

    def __init__(self, leader: Leader[RunHello], own: OwnSetup) -> None:
        self.is_local = leader.rendezvous.size == 1
        self.carries_files = bool(leader.rendezvous.secret) or self.is_local
        if not self.is_local:  # each keeps its own software, of which the user has been warned
            self.runtime_env_keys = SOFTWARE_KEYS | {"env_vars"}
        self.shares_interpreter = True
        self._leader = leader
        self._own = own
        self._shares = Shares({})
        self._agent: AgentServer | None = None
        self._held: dict[str, MemberStream[RunHello]] = {}
        leader.notify = lambda text: self.notify(text)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(printable(hello.name) for hello in self._hellos().values())

    def check(self, choice: EngineChoice, scaling: ScalingConfig, config: RunConfig) -> None:
        super().check(choice, scaling, config)
        if self.is_local:
            check_room_here(scaling, config)

    def open(self, scaling: ScalingConfig, unspecified: Collection[str] = ()) -> ScalingConfig:
        """A host that has yet to come is taken to be like this one."""
        rendezvous, own, present = self._leader.rendezvous, self._leader.own, self._hellos()
        hellos = {node: present.get(node, own) for node in map(str, range(rendezvous.size))}
        self._shares = Shares({node: hello.slots for node, hello in hellos.items()})
        for node in filter(Request.of(scaling).excludes, self.look().nodes):
            del hellos[node.id]
        if not hellos:
            raise ValueError(f"{spell('exclude_hosts')} leaves no host.")
        scaling = self._shares.share_out(scaling, unspecified, {node: hello.facts for node, hello in hellos.items()})
        if "workers" in unspecified and 0 < rendezvous.enough < rendezvous.size:
            least = max(1, scaling.max_workers // len(hellos)) * rendezvous.enough
            scaling = dataclasses.replace(scaling, num_workers=(min(least, scaling.max_workers), scaling.max_workers))
        return scaling

    def has_room(self, scaling: ScalingConfig, unspecified: Collection[str]) -> bool:
        """On the hosts that are here."""
        return plan(Request.of(self.open(scaling, unspecified)), self.look().nodes) is not None

    def look(self) -> Cluster:
        return Cluster(tuple(self._node(node, hello) for node, hello in self._hellos().items()))

    def acquire(self, bundles: Mapping[str, Sequence[Resources]], seconds: float) -> dict[str, list[Gpus]] | None:
        deadline = time.monotonic() + seconds
        while not bundles.keys() <= (hellos := self._hellos()).keys():
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.02)
        self._held |= {node: self._leader.members[int(node)] for node in bundles if node != "0"}
        if self.carries_files and not all(hellos[node].has_job for node in bundles):
            self.shares_interpreter = False
        return {node: gpus_for(wanted, hellos[node].facts.gpus) for node, wanted in bundles.items()}

    def start_agent(self, node: str) -> Stream:
        if node == "0":
            self._agent = JoinedAgent.serve(self._own, self._leader.probe_secret)
            return self._agent.channel
        self._held[node].is_in_use = True
        return self._held[node]

    def connect(self, node: str, wake: Callable[[], None]) -> AgentClient:
        if node == "0" or self._leader.rendezvous.secret:
            return super().connect(node, wake)
        return UntrustedClient(self.start_agent(node), wake, printable(self._held[node].hello.name))

    def release(self, node: str) -> None:
        if node == "0":
            self.close()
        elif member := self._held.pop(node, None):
            member.end("has been let go.")

    def close(self) -> None:
        """The members stay, to hear how the run has ended."""
        if self._agent:
            self._agent.stop()

    def ping(self, node: Node) -> Literal["up", "silent", "refused"]:
        if node.id == "0" or (self._held.get(node.id) or self._leader.members[int(node.id)]).is_up:
            return "up"
        return "silent"

    def _hellos(self) -> dict[str, RunHello]:
        return {"0": self._leader.own} | {str(rank): member.hello for rank, member in self._leader.present.items()}

    def _node(self, node: str, hello: RunHello) -> Node:
        """Behind NAT, only the other end of a connection knows the address by which a host is reached."""
        members, reached_at = self._leader.present, None
        if node == "0" and (first := next(iter(members.values()), None)):
            reached_at = (first.hello.sees_leader_as or first.reached_at[0], first.reached_at[1])
        found = self._shares.node(node, replace(hello.facts, name=printable(hello.name), reached_at=reached_at))
        member = members.get(int(node))
        return dataclasses.replace(found, contact=Contact(also_known_as=(member.ip,))) if member else found
