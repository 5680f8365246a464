"""The one interface of all engines."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from trainwire._placement.model import Cluster, Node, Request, Resources
from trainwire._worker.agent import HostAgent

P = ParamSpec("P")
T = TypeVar("T")

Notify = Callable[[str], None]
Gpus = tuple[str, ...]  # ids as in CUDA_VISIBLE_DEVICES


@dataclass(frozen=True)
class PlacedHost:
    node: Node
    gpus_by_worker: tuple[Gpus, ...] = ()  # one entry for each worker
    threads: int = 1

    @property
    def name(self) -> str:
        return self.node.name


class Engine(Protocol):
    """Nodes are named by their ids."""

    @property
    def shares_interpreter(self) -> bool:
        """Whether workers import from the driver's own sys.path, so that no sources need to travel."""

    def look(self) -> Cluster:
        """The nodes that can take workers."""

    def reserve(self, bundles: Mapping[str, Sequence[Resources]], seconds: float) -> dict[str, list[Gpus]] | None:
        """All of them, with each bundle's GPUs, or nothing."""

    def ask_for_more(self, request: Request | None, avoid: Sequence[str]) -> None:
        """Shows an autoscaler what is wanted. None takes that back."""

    def threads_for(self, cpus: float | None, workers: int) -> int:
        """For each of so many workers on a node, where the user asked for `cpus`."""

    def start_agent(self, node: str) -> None: ...

    def release(self, node: str) -> None:
        """Gives back the node's reservation, and ends its agent, without waiting for the node."""

    def submit(
        self, node: str, method: Callable[Concatenate[HostAgent, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """Calls to one node run in order."""

    def is_loss(self, error: BaseException) -> bool:
        """Whether a call failed because the agent is gone."""

    def explain(self, error: BaseException) -> str:
        """Why a call failed, as the end of a sentence that begins with the host's name."""

    def answers(self, node: Node) -> bool:
        """Whether the machine is there at all, however busy. It may take seconds."""

    def draining(self) -> dict[str, int]:
        """Nodes that are about to go, each with its deadline in Unix milliseconds, or 0."""

    def close(self) -> None:
        """Stops every agent and gives back all that was reserved."""
