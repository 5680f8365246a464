"""Measures the network between hosts, and says whether a job can train there: on a Ray cluster, on plain hosts,
or on this host alone. Exit code 0: can train; 1: cannot; 2: bad usage."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from trainwire._cli.common import add_host_options, add_network_options, network_config, notify

NAME = "doctor"
HELP = "check whether hosts can train together, and say why not"
_DEFAULT_PORT = 29500


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--address", metavar="HOST:PORT", help="a Ray cluster (default: RAY_ADDRESS)")
    parser.add_argument("--from", dest="saved", type=Path, metavar="FILE", help="explain a saved report")
    parser.add_argument("--backend", choices=("gloo", "nccl"), help="default: nccl where there is a GPU")
    parser.add_argument("--json", action="store_true", help="print a versioned report")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every address and link")
    add_host_options(parser, timeout_s=60)
    add_network_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._control.doctor import Doctor
    from trainwire._net.meeting.terms import Terms
    from trainwire._net.saved import load
    from trainwire._net.settings import forwarded_variables

    flags = (arguments.nnodes, arguments.node_rank, arguments.master_addr)
    on_hosts = any(value is not None for value in (*flags, arguments.master_port))
    if sum(map(bool, (on_hosts, arguments.address, arguments.saved))) > 1:
        raise ValueError("give only one of --address, --from, and --nnodes with its companions")
    if arguments.saved and (arguments.use or arguments.avoid or arguments.backend):
        raise ValueError("--use, --avoid and --backend shape a measurement, so they cannot go with --from")
    if on_hosts and None in flags:
        raise ValueError("--nnodes, --node-rank and --master-addr go together")
    if on_hosts and arguments.node_rank >= arguments.nnodes:
        raise ValueError(
            f"--node-rank {arguments.node_rank} is past the last of {arguments.nnodes} hosts: ranks start at 0"
        )
    forwarded_variables(os.environ)

    style = "json" if arguments.json else "verbose" if arguments.verbose else "plain"
    doctor = Doctor(style, arguments.backend, network_config(arguments), notify)
    if arguments.saved:
        answer = doctor.explain(load(arguments.saved))
    elif not on_hosts and (arguments.address or os.environ.get("RAY_ADDRESS")):
        answer = doctor.examine_ray(arguments.address)
    else:
        place = ((arguments.master_addr or "").strip("[]"), arguments.master_port or _DEFAULT_PORT)
        terms = Terms(arguments.nnodes or 1, arguments.node_rank or 0, place, arguments.timeout, style.encode())
        answer = doctor.examine_hosts(terms)
    sys.stdout.write(answer.text + "\n")
    sys.stdout.flush()
    return 0 if answer.can_train else 1
