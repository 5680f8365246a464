"""Starts a script's run, together with other hosts where the flags or the platform say so."""

from __future__ import annotations

import argparse
import dataclasses
import os
import shlex
import shutil
from collections.abc import Collection, Mapping

from trainwire._cli.options import notify, torchrun_flags
from trainwire._cli.script_job import job_of
from trainwire._hosts.launchers.job import whole_number
from trainwire._hosts.launchers.joined import (
    HostGroup,
    group_from_flags,
    host_counts,
    refuse_separate_tasks,
    runs_on_each_host,
)
from trainwire._hosts.placement import Node, Request, room_for
from trainwire._hosts.provider import workers_on_host
from trainwire._hosts.select import ENGINE_VARIABLE, choose_engine, forecast
from trainwire._run.config import RunConfig, ScalingConfig
from trainwire._supervisor.context import Inputs
from trainwire._supervisor.platform import platform_group
from trainwire._supervisor.run import run_job


def run_script(
    arguments: argparse.Namespace, words: list[str], scaling: ScalingConfig, config: RunConfig, inputs: Inputs
) -> None:
    flags = torchrun_flags(arguments)
    group = None
    if not flags:
        group = _platforms_group(arguments, scaling, config)
    elif _starts_the_hosts(flags, config):
        scaling, unspecified = _on_engines_hosts(flags, scaling, inputs.unspecified, config)
        inputs = dataclasses.replace(inputs, unspecified=unspecified)
    else:
        is_local = (config.engine or os.environ.get(ENGINE_VARIABLE)) == "local" and "nnodes" not in flags
        group = group_from_flags({**flags, "standalone": "1"} if is_local else flags, os.environ)
        if config.engine and group.size > 1:
            raise ValueError(f"--engine local means one host, but --nnodes is {group.size}.")
    if group and arguments.max_restarts is None and (text := os.environ.get("PET_MAX_RESTARTS")):
        config.failure_config.max_failures = whole_number(text, "PET_MAX_RESTARTS")
    comes_from_host_0 = group and group.secret and group.rank and not arguments.is_module
    job = None
    if not comes_from_host_0 or os.path.exists(words[0]) or shutil.which(words[0]):
        job = job_of(words, arguments, inputs.selection.own_code)
    if group:
        from trainwire._supervisor.joined.host import HostCommand
        from trainwire._supervisor.joined.run import run_joined

        if group.size > 1:  # each host has a command and a copy of its own
            inputs = dataclasses.replace(inputs, start=None)
        variables = [f"{name}={value}" for name, value in config.worker_runtime_env.get("env_vars", {}).items()]
        identity = shlex.join([config.name or "", *variables, *words])
        run_joined(HostCommand(group, identity, job, scaling, config, inputs))
    elif job:
        run_job(job, scaling, config, inputs)


def _platforms_group(arguments: argparse.Namespace, scaling: ScalingConfig, config: RunConfig) -> HostGroup | None:
    group = platform_group(config, scaling if arguments.workers else None)
    if arguments.workers or arguments.workers_per_host:
        return group if group and group.size > 1 else None
    if group and os.environ.get("PET_NNODES"):  # to torchrun, that is --nnodes
        return dataclasses.replace(group, is_asked_for=True)
    if not group and (choice := choose_engine(config.engine, config.hosts)).name == "local" and not choice.is_named:
        refuse_separate_tasks(os.environ)
    return group


def _starts_the_hosts(flags: Mapping[str, str], config: RunConfig) -> bool:
    """Whether an engine does, and not the user or a platform."""
    if config.hosts or config.engine:
        return config.engine != "local"
    return not runs_on_each_host(flags, os.environ) and choose_engine(None).name != "local"


def _on_engines_hosts(
    flags: Mapping[str, str], scaling: ScalingConfig, unspecified: Collection[str], config: RunConfig
) -> tuple[ScalingConfig, Collection[str]]:
    """torchrun's sizes, and what they still leave open: so many workers on each host, of all unless --nnodes says."""
    if other := sorted(flags.keys() & {"standalone", "node-rank", "master-addr", "rdzv-endpoint"}):
        raise ValueError(f"--{other[0]} is for a command that runs on each host, so leave out --hosts and --engine.")
    if not flags.keys() & {"nnodes", "nproc-per-node"}:
        return scaling, unspecified
    if "workers" not in unspecified:
        raise ValueError("--nnodes and --workers both say how large the job is, so give one of them.")
    word = flags.get("nproc-per-node", str(scaling.workers_per_host or "")).lower()
    hosts = host_counts(flags["nnodes"]) if "nnodes" in flags else None
    is_ray = choose_engine(config.engine, config.hosts).name == "ray"
    if word.isdecimal() and not is_ray:
        each = whole_number(word, "--nproc-per-node", 1)
    else:
        nodes = _usable_nodes(scaling, config, int(word) if word.isdecimal() else 1, "gpus" in unspecified)
        counts = [workers_on_host(word, int(node.total.get("GPU", 0)), node.total.get("CPU", 0)) for node in nodes]
        if len(set(counts)) > 1:
            raise ValueError(
                f"the hosts would take {min(counts)} to {max(counts)} workers each. Give --workers instead."
            )
        each = counts[0]
        if is_ray:  # its nodes are not ours unless we reserve them
            hosts = hosts or (len(nodes), len(nodes))
            gpus = int(min(node.total.get("GPU", 0) for node in nodes)) // each
            if gpus and "gpus" in unspecified:
                resources = {**(scaling.resources_per_worker or {}), "GPU": gpus}
                scaling = dataclasses.replace(scaling, use_gpu=True, resources_per_worker=resources)
    if not hosts:
        return dataclasses.replace(scaling, num_workers=each, workers_per_host=each), unspecified
    least, most = (each * count for count in hosts)
    scaling = dataclasses.replace(scaling, num_workers=(least, most) if least < most else most, workers_per_host=each)
    return scaling, [name for name in unspecified if name != "workers"]


def _usable_nodes(scaling: ScalingConfig, config: RunConfig, workers: int, prefers_gpus: bool) -> list[Node]:
    """On Ray, a node without GPUs beside some that have them is a head or a helper."""
    outlook, request = forecast(scaling, ["workers"], config, notify), Request.of(scaling)
    nodes = [node for node in outlook.nodes if request.admits(node, request.selectors[0])]
    if choose_engine(config.engine, config.hosts).name == "ray":
        nodes = [node for node in nodes if room_for(request.each, node.total) >= workers]
        nodes = [node for node in nodes if prefers_gpus and node.total.get("GPU", 0) >= workers] or nodes
    if not nodes:
        raise ValueError(f"no host has room for {workers} workers. `trainwire plan` shows what they have.")
    return nodes
