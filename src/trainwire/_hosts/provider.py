"""The one interface of all host providers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from trainwire._agent.protocol.client import AgentClient
from trainwire._background import Notify
from trainwire._hosts.placement import Cluster, Node, Request, Resources
from trainwire._link.channel import Stream
from trainwire._run.config import ScalingConfig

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
    sends_files_through_agent: bool = False  # and never over the chosen network
    carries_files: bool = True  # checkpoints may travel to and from hosts that do not see the run directory
    left_out: frozenset[str] = frozenset()  # the entries of `exclude_hosts` whose hosts `look` does not even show
    notify: Notify = print  # the terminal's at first, and the run's once that has a log

    def open(self, scaling: ScalingConfig, unspecified: Collection[str] = ()) -> ScalingConfig:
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


# How many workers a host's devices call for, which GPUs each gets, and how it numbers them.


def workers_on_host(word: str, gpus: int, cpus: float) -> int:
    """As torchrun reads --nproc-per-node. Without that, there is one for each GPU."""
    if word.isdecimal() and int(word):
        return int(word)
    if word not in ("", "gpu", "cpu", "auto"):
        raise ValueError(f"--nproc-per-node is {word!r}, not a number from 1, gpu, cpu or auto.")
    if word == "gpu" and not gpus:
        raise ValueError("--nproc-per-node is gpu, but a host has no GPU.")
    return max(1, int(cpus) if word == "cpu" or (word == "auto" and not gpus) else gpus)


def gpus_for(bundles: Sequence[Resources], gpus: Sequence[str]) -> list[tuple[str, ...]]:
    """For each of a host's bundles. Those of the workers come first, and are alike."""
    each = bundles[0].get("GPU")
    return (share_out(gpus, bundles.count(bundles[0]), each) if each else None) or [()] * len(bundles)


def share_out(gpus: Sequence[str], workers: int, each: float) -> list[tuple[str, ...]] | None:
    """None if there are too few. Fractions fill one GPU before the next, as on Ray."""
    if each >= 1:
        slices = [slice(worker * int(each), (worker + 1) * int(each)) for worker in range(workers)]
    else:
        per_gpu = int(1 / each + 1e-9)
        slices = [slice(worker // per_gpu, worker // per_gpu + 1) for worker in range(workers)]
    return [tuple(gpus[part]) for part in slices] if slices[-1].stop <= len(gpus) else None


def number_devices(gpus_by_worker: Sequence[Sequence[str]]) -> tuple[list[str], list[tuple[int, ...]]]:
    """A host's CUDA_VISIBLE_DEVICES, and each worker's indices into it.

    Workers see each other's GPUs, because NCCL needs that for its direct paths.
    """
    visible = list(dict.fromkeys(gpu for gpus in gpus_by_worker for gpu in gpus))
    return visible, [tuple(map(visible.index, gpus)) for gpus in gpus_by_worker]
