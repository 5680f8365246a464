"""The one interface of all host providers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from trainwire._background import Notify
from trainwire._config import ScalingConfig
from trainwire._placement.model import Cluster, Node, Request, Resources
from trainwire._protocol.channel import Stream
from trainwire._protocol.client import AgentClient

Gpus = tuple[str, ...]  # ids as in CUDA_VISIBLE_DEVICES


@dataclass(frozen=True)
class Software:
    """What each host must have."""

    framework: str = ""  # a module
    python: str = ""
    requirements: str = ""  # the text of such a file
    advice: str = ""  # how this user names a Python


@dataclass(frozen=True)
class Needs:
    """What a run asks of its hosts, whichever they are."""

    secret: bytes
    runtime_env: Mapping[str, Any] = field(default_factory=dict)
    uses_gpus: bool = True
    software: Software = Software()
    python_version: str = ""  # set where a function travels, whose bytecode only that version runs
    silence_limit_s: float = 600.0

    @property
    def variables(self) -> Mapping[str, str]:
        return self.runtime_env.get("env_vars") or {}


class HostProvider(Protocol):
    """Nodes are named by their ids. Calls may block, so the supervisor makes them in the background."""

    shares_interpreter: bool  # workers import from the driver's own sys.path, so that no sources need to travel
    is_shared: bool = False  # other jobs may hold the rest of a host
    keeps_working_directory: bool = False  # hosts keep a copy from run to run, and all files go through the agent
    carries_files: bool = True  # checkpoints may travel to and from hosts that do not see the run directory
    left_out: frozenset[str] = frozenset()  # the entries of `exclude_hosts` whose hosts `look` does not even show
    notify: Notify = print  # the terminal's at first, and the run's once that has a log

    def open(self, scaling: ScalingConfig, left_open: Collection[str] = ()) -> ScalingConfig:
        """Reaches the hosts. Fills in "workers" and "gpus" where the user has left them open, and the hosts say."""
        return scaling

    def look(self) -> Cluster:
        """The nodes that can take workers."""

    def acquire(self, bundles: Mapping[str, Sequence[Resources]], seconds: float) -> dict[str, list[Gpus]] | None:
        """All of them, with each bundle's GPUs, or nothing."""

    def threads_for(self, node: Node, cpus: float | None, workers: int) -> int:
        """For each of so many workers on a node, where the user asked for `cpus`."""

    def start_agent(self, node: str) -> Stream: ...

    def connect(self, node: str, wake: Callable[[], None]) -> AgentClient:
        return AgentClient(self.start_agent(node), wake)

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
