"""The options that name hosts to log in to, and what runs on them."""

from __future__ import annotations

import argparse
import os
from typing import Any

from trainwire._config.hosts import read_hostfile


def add_ssh_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("hosts over SSH")
    lists = group.add_mutually_exclusive_group()
    lists.add_argument(
        "--hosts",
        action="append",
        metavar="LIST",
        help="the hosts to log in to, as in gpu1,gpu2 or gpu[1-8] or me@gpu1:2222",
    )
    lists.add_argument("--hostfile", metavar="FILE", help="a file with one host on each line, as for MPI or DeepSpeed")
    group.add_argument(
        "--python",
        metavar="PATH",
        help="the Python to use on the hosts (default: the first found that has your framework)",
    )
    group.add_argument(
        "--requirements", metavar="FILE", help="build an environment from this requirements file on each host, with uv"
    )
    group.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="set a variable for the workers; NAME alone passes on your own value",
    )


def host_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """As arguments of RunConfig."""
    variables = {}
    for name, equals, value in (item.partition("=") for item in arguments.env):
        if not name or not (equals or name in os.environ):
            raise ValueError(f"--env {name}: no such variable is set here. Write NAME=VALUE to give it a value.")
        variables[name] = value if equals else os.environ[name]
    runtime_env = {"env_vars": variables, "py_executable": arguments.python, "uv": arguments.requirements}
    return {
        "engine": arguments.engine,
        "hosts": read_hostfile(arguments.hostfile) if arguments.hostfile else arguments.hosts,
        "worker_runtime_env": {name: value for name, value in runtime_env.items() if value},
    }
