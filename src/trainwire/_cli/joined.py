"""Starts a script's run, together with other hosts where the flags or the platform say so."""

from __future__ import annotations

import argparse
import dataclasses
import os
import shlex
from collections.abc import Mapping

from trainwire._cli.torchrun_flags import torchrun_flags
from trainwire._config import RunConfig, ScalingConfig
from trainwire._launchers.job import whole_number
from trainwire._launchers.joined import group_from_flags
from trainwire._script_job import script_job
from trainwire._supervisor.context import Inputs
from trainwire._supervisor.run import run_job
from trainwire._trainers.platform import platform_group


def run_script(
    arguments: argparse.Namespace, words: list[str], scaling: ScalingConfig, config: RunConfig, inputs: Inputs
) -> None:
    flags = torchrun_flags(arguments)
    if flags and (config.hosts or config.engine not in (None, "local")):
        group, scaling = None, _on_listed_hosts(flags, scaling)
    elif flags:
        group = group_from_flags(flags, os.environ)
        if config.engine and group.size > 1:
            raise ValueError(f"--engine local means one host, but --nnodes is {group.size}.")
    else:
        group = platform_group(config, scaling if arguments.workers else None)
        if group and group.size == 1 and (arguments.workers or arguments.workers_per_host):
            group = None
    if group and arguments.max_restarts is None and (text := os.environ.get("PET_MAX_RESTARTS")):
        config.failure_config.max_failures = whole_number(text, "PET_MAX_RESTARTS")
    comes_from_host_0 = group and group.secret and group.rank and not arguments.is_module
    job = None
    if not comes_from_host_0 or os.path.exists(words[0]):
        job = script_job(words[0], arguments.is_module, words[1:], arguments.backend)
    if group:
        from trainwire._trainers.joined.command import HostCommand
        from trainwire._trainers.joined.run import run_joined

        variables = [f"{name}={value}" for name, value in config.worker_runtime_env.get("env_vars", {}).items()]
        identity = shlex.join([config.name or "", *variables, *words])
        run_joined(HostCommand(group, identity, job, scaling, config, inputs))
    elif job:
        run_job(job, scaling, config, inputs)


def _on_listed_hosts(flags: Mapping[str, str], scaling: ScalingConfig) -> ScalingConfig:
    """Where one command starts all hosts, only the sizes make sense."""
    if other := sorted(flags.keys() - {"nproc-per-node"}):
        raise ValueError(f"--{other[0]} is for a command that runs on each host, so leave out --hosts and --engine.")
    each = whole_number(flags["nproc-per-node"], "--nproc-per-node, with --hosts or --engine,", 1)
    return dataclasses.replace(scaling, num_workers=each, workers_per_host=each)
