"""Has spare hosts import the framework before they are needed."""

from __future__ import annotations

from collections.abc import Set

from trainwire._agent.protocol.client import AgentClient
from trainwire._background import in_background
from trainwire._hosts.provider import HostProvider
from trainwire._supervisor.agents import Agents, PlacedHost
from trainwire._supervisor.checkpoints.transfer import FileTransfer
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.launch import Launch
from trainwire._supervisor.placer import Placer


class Spares:
    """Its calls block, and must not overlap with each other or with the placer's."""

    def __init__(self, context: RunContext, provider: HostProvider, placer: Placer) -> None:
        self._context = context
        self._provider = provider
        self._placer = placer
        self._warming: dict[AgentClient, Agents] = {}
        self._announced: set[str] = set()

    def stand_by(self) -> None:
        """While all hosts answer. An idle node of a shared cluster is not this run's to hold."""
        if self._provider.is_shared:
            self.cancel()
            self._placer.release_spares()
        else:
            self._prepare_without({self._placer.largest_host})

    def can_replace(self, nodes: Set[str]) -> bool:
        """Whether the workers fit on other hosts that answer. Those then get ready, in the background."""
        return self._prepare_without(nodes) or self._placer.has_room_without(nodes)

    def cancel(self) -> None:
        """An attempt finishes what is left undone on the hosts that it takes."""
        while self._warming:
            self._warming.popitem()[1].cancel()

    def _prepare_without(self, nodes: Set[str]) -> bool:
        spares = self._placer.hold_spares(nodes)
        for host in spares or ():
            if host.agent not in self._warming:
                self._warming[host.agent] = agents = Agents([host])
                in_background(self._warm, host, agents)  # an error shows again if the host is used
        return spares is not None

    def _warm(self, host: PlacedHost, agents: Agents) -> None:
        if host.node.id not in self._announced:
            self._announced.add(host.node.id)
            self._context.recorder.notify(f"getting {host.node.name} ready as a spare")
        Launch(self._context, agents, FileTransfer(agents), attempt=0).prepare_hosts(self._provider)
