"""Options that several commands share."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainwire import _printing
from trainwire._config import NetworkConfig

if TYPE_CHECKING:
    from trainwire._launchers.schedulers import Flags

MAX_HOSTS = 100_000


def notify(text: str) -> None:
    _printing.put(sys.stderr, f"trainwire: {text}\n")
    _printing.flush()


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return float(text)


def add_host_options(parser: argparse.ArgumentParser, timeout_s: float) -> None:
    group = parser.add_argument_group("hosts that no launcher describes (run the command on each of them)")
    group.add_argument("--nnodes", type=whole_number(1, MAX_HOSTS), metavar="N", help="the number of hosts")
    group.add_argument(
        "--node-rank",
        "--node_rank",
        type=whole_number(0, MAX_HOSTS),
        metavar="R",
        help="this host's number, counting from 0",
    )
    group.add_argument("--master-addr", "--master_addr", metavar="HOST", help="the name or address of host 0")
    group.add_argument(
        "--master-port",
        "--master_port",
        type=whole_number(1, 65535),
        metavar="PORT",
        help="the port on host 0 where the hosts meet (default: 29500, or the first of --ports)",
    )
    group.add_argument(
        "--timeout",
        type=seconds,
        default=timeout_s,
        metavar="SECONDS",
        help="how long to wait for the other hosts (default: %(default)g)",
    )


def add_network_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("network")
    group.add_argument(
        "--backend",
        choices=("gloo", "nccl", "grpc"),
        help="the library that will carry the training traffic (default: grpc for TensorFlow, nccl on GPUs, else gloo)",
    )
    for name, meaning in (("use", "use only"), ("avoid", "never use")):
        text = f"{meaning} these interfaces, patterns or subnets, as in eth0,ib*,10.0.0.0/8"
        group.add_argument(f"--{name}", action="append", default=[], metavar="LIST", help=text)
    group.add_argument(
        "--ports", metavar="LOW-HIGH", help="listen only on these TCP ports, to get through a firewall or NAT"
    )
    group.add_argument(
        "--outside-address",
        default="",
        metavar="IP",
        help="the address at which other hosts reach this one through NAT (default: the one that they see)",
    )


def add_tunnel_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tunnel",
        action="store_true",
        help="send the job's traffic through SSH if the --hosts cannot connect directly",
    )


def command_words(remainder: list[str]) -> list[str]:
    return remainder[1:] if remainder[:1] == ["--"] else remainder


def flags_of(arguments: argparse.Namespace) -> Flags:
    from trainwire._launchers.schedulers import Flags

    return Flags(arguments.nnodes, arguments.node_rank, arguments.master_addr, arguments.master_port)


def network_config(arguments: argparse.Namespace) -> NetworkConfig:
    from trainwire._net.settings import parse_outside, parse_ports

    return NetworkConfig(
        use=arguments.use,
        avoid=arguments.avoid,
        ports=parse_ports(arguments.ports, "--ports"),
        outside_address=parse_outside(arguments.outside_address, "--outside-address"),
        tunnel=getattr(arguments, "tunnel", False),
    )
