"""The one interface of all host providers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from trainwire._placement.model import Cluster, Node, Request, Resources
from trainwire._protocol.channel import Stream

Gpus = tuple[str, ...]  # ids as in CUDA_VISIBLE_DEVICES


class HostProvider(Protocol):
    """Nodes are named by their ids. Calls may block, so the supervisor makes them in the background."""

    shares_interpreter: bool  # workers import from the driver's own sys.path, so that no sources need to travel

    def look(self) -> Cluster:
        """The nodes that can take workers."""

    def acquire(self, bundles: Mapping[str, Sequence[Resources]], seconds: float) -> dict[str, list[Gpus]] | None:
        """All of them, with each bundle's GPUs, or nothing."""

    def threads_for(self, cpus: float | None, workers: int) -> int:
        """For each of so many workers on a node, where the user asked for `cpus`."""

    def start_agent(self, node: str) -> Stream: ...

    def release(self, node: str) -> None:
        """Gives back the node's reservation, and ends its agent, without waiting for the node."""

    def close(self) -> None:
        """Stops every agent and gives back all that was reserved."""

    def ask_for_more(self, request: Request | None, avoid: Sequence[str]) -> None:
        """Shows an autoscaler what is wanted. None takes that back."""
        return

    def ping(self, node: Node) -> Literal["up", "silent", "refused"]:
        """Whether the machine is there at all, however busy. It takes up to a second."""
        return "up"

    def draining(self) -> dict[str, int]:
        """Nodes that are about to go, each with its deadline in Unix milliseconds, or 0."""
        return {}
