"""Measures the network between your hosts, and says whether a job can train there. With no options it checks the hosts
that `trainwire run` would use from here. It exits with 0 if they can train, 1 if they cannot, and 2 for bad usage. For
example: `trainwire doctor --hosts gpu1,gpu2`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from trainwire._cli.options import (
    add_exclude_option,
    add_host_options,
    add_network_options,
    add_ssh_options,
    add_tunnel_option,
    command_words,
    flags_of,
    host_settings,
    network_config,
    notify,
)
from trainwire._cli.runs import check_page_path, write_page
from trainwire._run.config import ENGINES, NetworkConfig, RunConfig

if TYPE_CHECKING:
    from trainwire._supervisor.doctor import Doctor, Examination

NAME = "doctor"
HELP = "check whether hosts can train together, and say why not"


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [-- TORCHRUN_OR_ACCELERATE_COMMAND]"
    parser.add_argument(
        "--address", metavar="HOST:PORT", help="the Ray cluster to check (default: the one that ray.init() finds)"
    )
    parser.add_argument("--engine", choices=ENGINES, help="where the hosts come from; local checks this machine alone")
    parser.add_argument(
        "--from", dest="saved", type=Path, metavar="FILE", help="explain a report that --json or a run has saved"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the findings as a web page")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every address and link")
    parser.add_argument(
        "--collectives",
        action="store_true",
        help="also run a matrix product on every device and a real all-reduce, and name a host that fails or is slow",
    )
    add_exclude_option(parser)
    add_ssh_options(parser)
    add_host_options(parser, timeout_s=60)
    add_network_options(parser)
    add_tunnel_option(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._hosts.launchers.discover import discover
    from trainwire._hosts.slurm_allocation import allocating_job
    from trainwire._net.saved import load
    from trainwire._net.settings import forwarded_variables
    from trainwire._supervisor.doctor import WITH_PAGE, Doctor
    from trainwire._supervisor.joined.meeting import launch_environ

    flags, command = flags_of(arguments), command_words(arguments.command)
    network = network_config(arguments)
    on_hosts = bool(command) or any(value is not None for value in vars(flags).values())
    over_ssh = arguments.hosts or arguments.hostfile
    if sum(map(bool, (on_hosts, over_ssh, arguments.address, arguments.saved))) > 1:
        raise ValueError("give only one of --hosts, --address, --from, and --nnodes or a launcher's command")
    if arguments.engine and (on_hosts or arguments.address or arguments.saved):
        raise ValueError("--engine cannot go with --address, --from, --nnodes or a launcher's command")
    if arguments.saved and (arguments.backend or network != NetworkConfig()):
        raise ValueError(
            "the network options, such as --use and --backend, shape a measurement, so they cannot go with --from"
        )
    if arguments.saved and (arguments.collectives or arguments.exclude):
        raise ValueError("--collectives and --exclude shape a measurement, so they cannot go with --from")
    network._check_tunnel(not (on_hosts or arguments.address), "--address, --nnodes or a launcher's command")
    forwarded_variables(os.environ)
    check_page_path(arguments.html)

    style = "json" if arguments.json else "verbose" if arguments.verbose else "plain"
    if arguments.html:
        style += WITH_PAGE
    doctor = Doctor(style, arguments.backend, network, notify, arguments.collectives, arguments.exclude)
    if arguments.saved:
        answer = doctor.explain(load(arguments.saved))
    elif arguments.address:
        answer = doctor.examine_ray(arguments.address)
    elif not on_hosts and (over_ssh or arguments.engine or os.environ.get("RAY_ADDRESS")):
        answer = _examine_engine(doctor, arguments)
    elif job := discover(flags, command, launch_environ(network)):
        # A batch script has the variables of a task, though it runs only once.
        if job.source == "Slurm" and not on_hosts and allocating_job():
            answer = _examine_engine(doctor, arguments)
        else:
            answer = doctor.examine_hosts(job, arguments.timeout)
    elif on_hosts:
        raise ValueError("that describes no job: --nnodes, --node-rank and --master-addr go together")
    else:
        answer = _examine_engine(doctor, arguments)
    sys.stdout.write(answer.text + "\n")
    sys.stdout.flush()
    if arguments.html:
        write_page(arguments.html, answer.page)
    return 0 if answer.can_train else 1


def _examine_engine(doctor: Doctor, arguments: argparse.Namespace) -> Examination:
    """The hosts that a run started here would get."""
    from trainwire._hosts.select import check_tunnel, select_engine

    config = RunConfig(**host_settings(arguments))
    choice = select_engine(config.engine, config.hosts)
    check_tunnel(doctor.network, choice)
    if choice.because:
        notify(str(choice))
    if choice.name != "local":
        return doctor.examine_engine(choice, config.worker_runtime_env)
    return doctor.examine_hosts(None, arguments.timeout)
