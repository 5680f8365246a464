"""Decides which engine a run uses, and makes its host provider."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import shutil
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainwire._background import Notify
from trainwire._errors import TrainingFailedError
from trainwire._hosts import slurm_allocation as slurm
from trainwire._hosts.placement import Node, Placement, Request, explain_shortfall, if_idle, note_idle_hosts, plan
from trainwire._hosts.provider import EngineChoice, HostProvider, Needs
from trainwire._hosts.ray.connection import (
    address_of_last_start,
    connect_to_ray,
    ray_is_connected,
    ray_is_installed,
    ray_is_private,
    require_ray,
    user_has_connected,
    users_of_ray_here,
)
from trainwire._run.config import ENGINES, NetworkConfig, RunConfig, ScalingConfig, check_choice
from trainwire._run.config.checks import spell
from trainwire._run.config.hosts import HOSTS_VARIABLE, parse_hosts

ENGINE_VARIABLE = "TRAINWIRE_ENGINE"
_ON_ONE_NODE = "trainwire._hosts.slurm:OneNodeProvider"


def check_tunnel(network: NetworkConfig, choice: EngineChoice) -> None:
    network._check_tunnel(_provider_class(choice).can_tunnel, f"the {choice.title}")


def select_engine(asked: str | None, hosts: str | Sequence[str] | None = None) -> EngineChoice:
    """Chooses, and connects to Ray if that is the choice."""
    return _with_hosts(choose_engine(asked, hosts))


def choose_engine(asked: str | None, hosts: str | Sequence[str] | None = None) -> EngineChoice:
    """Looks for a cluster in the order in which `ray.init()` does. It imports no Ray and opens no connection."""
    if hosts is not None:
        if asked not in (None, "ssh"):
            raise ValueError(
                f"{spell('hosts')} names hosts to reach over SSH, so it cannot go with the engine {asked!r}."
            )
        return EngineChoice("ssh", "", ssh_hosts=parse_hosts(hosts, spell("hosts")))
    if name := asked or os.environ.get(ENGINE_VARIABLE):
        check_choice(ENGINE_VARIABLE + "={}", name, ENGINES)
    if name and name != "ssh":
        return EngineChoice(name, f"engine={asked!r}" if asked else f"{ENGINE_VARIABLE}={name}", is_named=True)
    if listed := os.environ.get(HOSTS_VARIABLE, "").strip():
        return EngineChoice("ssh", f"{HOSTS_VARIABLE} is set", ssh_hosts=parse_hosts(listed, HOSTS_VARIABLE))
    if name:
        raise ValueError(f"The SSH engine needs a list of hosts: give {spell('hosts')}, or set {HOSTS_VARIABLE}.")
    if ray_is_private() and (slurms := _without_ray("")).name == "slurm":
        return slurms
    if ray_is_connected():
        return EngineChoice("ray", "ray.init() was called" if user_has_connected() else "")
    if os.environ.get("RAY_ADDRESS"):
        return EngineChoice("ray", "RAY_ADDRESS is set")
    if not (address := address_of_last_start()):
        return _without_ray("")
    if not (users := users_of_ray_here()):
        return _without_ray(f"this host has left the Ray cluster at {address}; `ray stop` forgets it")
    if os.getuid() not in users:  # the job would run as that user, and its files be theirs to read
        return _without_ray(f"the Ray cluster at {address} is another user's; RAY_ADDRESS=auto uses it")
    if not ray_is_installed():
        return _without_ray(f"a Ray cluster runs at {address}, but this Python has no Ray")
    return EngineChoice("ray", f"found a cluster at {address}", found_at=address)


def _without_ray(because: str) -> EngineChoice:
    if not (job_id := slurm.allocating_job()):
        return EngineChoice("local", because)
    if not shutil.which("srun"):
        return EngineChoice("local", f"this is Slurm job {job_id}, but srun is not on the PATH")
    if slurm.is_on_only_node():
        return EngineChoice("local", f"Slurm job {job_id} has one node", allocation=slurm.allocation_of_this_node(0))
    return EngineChoice("slurm", f"job {job_id}")


def _with_allocation(choice: EngineChoice) -> EngineChoice:
    """A job's variables may have outlived it, as in tmux."""
    if not (job_id := slurm.surrounding_job()):
        raise ValueError("The Slurm engine needs an allocation: run this in a batch script, or under salloc.")
    try:
        allocation = slurm.read_allocation(job_id)
    except slurm.SlurmError as error:
        if choice.is_named or slurm.is_batch_script():
            raise TrainingFailedError(
                f"Cannot learn the nodes of Slurm job {job_id}: {error}\n"
                f"To use this host alone, set {ENGINE_VARIABLE}=local."
            ) from None
        return _with_hosts(EngineChoice("local", f"cannot use Slurm job {job_id}: {error}"))
    return replace(choice, hosts=tuple(allocation.shares), allocation=allocation)


def _with_hosts(choice: EngineChoice) -> EngineChoice:
    if choice.name == "slurm":
        return _with_allocation(choice)
    if choice.name == "local":
        return replace(choice, hosts=(socket.gethostname(),))
    if choice.name == "ssh":
        return replace(choice, hosts=tuple(map(str, choice.ssh_hosts)))
    return _with_ray_cluster(choice) if choice.name == "ray" else choice


def _with_ray_cluster(choice: EngineChoice) -> EngineChoice:
    require_ray(choice.because)
    try:
        connect_to_ray(choice.found_at)
    except TrainingFailedError as error:
        if not choice.found_at:
            raise
        raise TrainingFailedError(
            f"{error}\n`ray start` led to that address. To use this host alone, set {ENGINE_VARIABLE}=local."
        ) from None
    from trainwire._hosts.ray.cluster import look

    return replace(choice, hosts=tuple(dict.fromkeys(node.name for node in look().nodes)))


def make_provider(choice: EngineChoice, needs: Needs, notify: Notify) -> HostProvider:
    """It reaches no host before its `open`."""
    provider: HostProvider = _provider_class(choice)(choice, needs, notify)
    return provider


def _provider_class(choice: EngineChoice) -> Any:
    """Only the chosen one is imported."""
    return pkgutil.resolve_name(_ON_ONE_NODE if choice.name == "local" and choice.allocation else ENGINES[choice.name])


@dataclass(frozen=True)
class Forecast:
    """Where a request's workers would go. Making one reserves nothing."""

    engine: str
    nodes: tuple[Node, ...]
    plan: Placement | None
    outlook: str  # fits, busy, autoscaler or never
    explanation: str


def forecast(scaling: ScalingConfig, unspecified: Collection[str], config: RunConfig, notify: Notify) -> Forecast:
    choice = select_engine(config.engine, config.hosts)
    with contextlib.closing(make_provider(choice, Needs(b"", config.worker_runtime_env), notify)) as provider:
        request = Request.of(provider.open(scaling, unspecified))
        cluster = provider.look()
    nodes = cluster.nodes
    if found := plan(request, nodes):
        return Forecast(str(choice), nodes, found, "fits", note_idle_hosts(request, found, nodes))
    later = plan(request, if_idle(nodes))
    outlook = "busy" if later else "autoscaler" if cluster.has_autoscaler else "never"
    return Forecast(str(choice), nodes, later, outlook, explain_shortfall(request, nodes))
