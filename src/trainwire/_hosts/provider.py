"""The one interface of all host providers, and how they share a host's GPUs out among its workers."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Container, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal

from trainwire._agent.protocol.client import AgentClient
from trainwire._background import Notify
from trainwire._hosts.placement import Cluster, Node, Request, Resources
from trainwire._hosts.slurm_allocation import Allocation
from trainwire._link.channel import Stream
from trainwire._net.explain.words import listing, printable
from trainwire._run.config import RunConfig, ScalingConfig
from trainwire._run.config.hosts import SshHost

Gpus = tuple[str, ...]  # ids as in CUDA_VISIBLE_DEVICES
SOFTWARE_KEYS = frozenset({"py_executable", "pip", "uv"})  # Ray's runtime_env names a Python and packages by these
_TITLES = {"ray": "Ray", "slurm": "Slurm", "ssh": "SSH"}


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


@dataclass(frozen=True)
class EngineChoice:
    """Where a run's hosts come from, and why."""

    name: str
    because: str
    hosts: tuple[str, ...] = ()  # those that a job can be placed on
    found_at: str | None = None  # the address of a cluster that nobody asked for by name
    ssh_hosts: tuple[SshHost, ...] = ()
    allocation: Allocation | None = None  # also where the local engine has the only node of a Slurm job
    is_named: bool = False

    @property
    def title(self) -> str:
        return f"{_TITLES.get(self.name, self.name)} engine"

    def __str__(self) -> str:
        words = [self.title]
        if self.because:
            words.append(f"({self.because})")
        if self.hosts:
            words.append(f"on {listing(self.hosts)}")
        return printable(" ".join(words))


class HostProvider(abc.ABC):
    """Gives a run its hosts, and a byte stream to an agent on each.

    A new one takes `(choice, needs, notify)`, and has a line in `ENGINES`. Where a command gives a shell on a host,
    subclass `RemoteProvider`. Nodes are named by their ids. Calls may block, so the supervisor makes them in the
    background.
    """

    # What its hosts are
    is_local: bool = False  # the only one is the driver's own
    is_shared: bool = False  # other jobs may hold the rest of a host
    shares_interpreter: bool = False  # workers import from the driver's own sys.path, so that no sources need to travel
    has_ray: bool = False  # workers can read Ray Data themselves, and the driver can start Ray tasks
    decides_size: bool = False  # a trainer without a ScalingConfig takes all of them
    manager: str = "The cluster"  # who grants and drains them, as the subject of a sentence

    # What can travel to them
    carries_files: bool = True  # checkpoints, to and from hosts that do not see the run directory
    sends_files_directly: bool = False  # over the chosen network, and not through the agents
    can_tunnel: bool = False  # the nodes' ids are names by which they can log in to each other with ssh
    runtime_env_keys: Set[str] | None = frozenset({"env_vars"})  # None: all of Ray's

    left_out: frozenset[str] = frozenset()  # the entries of `exclude_hosts` whose hosts `look` does not even show
    notify: Notify = print  # the terminal's at first, and the run's once that has a log
    words_in_code: Callable[[], Container[str]] = frozenset  # the project's, which name the variables that it reads

    def check(self, choice: EngineChoice, scaling: ScalingConfig, config: RunConfig) -> None:
        """Raises ValueError where a run on these hosts cannot be what was asked for."""
        if config.network:
            config.network._check_tunnel(self.can_tunnel, f"the {choice.title}")
        known = self.runtime_env_keys
        if known is not None and (unknown := sorted(config.worker_runtime_env.keys() - known)):
            who = "only Ray, SSH and Slurm" if unknown[0] in SOFTWARE_KEYS else "only Ray"
            raise ValueError(
                f"RunConfig(worker_runtime_env): {who} can provide {unknown[0]!r}, and this run is on the {choice}."
            )

    def open(self, scaling: ScalingConfig, unspecified: Collection[str] = ()) -> ScalingConfig:
        """Reaches the hosts. Fills in "workers" and "gpus" where the user has left them open, and the hosts say."""
        return scaling

    @abc.abstractmethod
    def look(self) -> Cluster:
        """The nodes that can take workers."""

    @abc.abstractmethod
    def acquire(self, bundles: Mapping[str, Sequence[Resources]], seconds: float) -> dict[str, list[Gpus]] | None:
        """All of them, with each bundle's GPUs, or nothing."""

    def threads_for(self, node: Node, cpus: float | None, workers: int) -> int:
        """For each of so many workers on a node, where the user asked for `cpus`."""
        return max(1, int(cpus or node.total["CPU"] / workers))

    @abc.abstractmethod
    def start_agent(self, node: str) -> Stream: ...

    def connect(self, node: str, wake: Callable[[], None]) -> AgentClient:
        return AgentClient(self.start_agent(node), wake)

    @abc.abstractmethod
    def release(self, node: str) -> None:
        """Gives back the node's reservation, and ends its agent, without waiting for the node."""

    @abc.abstractmethod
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
