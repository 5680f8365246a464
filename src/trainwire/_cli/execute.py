"""Runs your own launcher on the best network. Start it on every host: the copies meet, measure the network, and then
run COMMAND on the addresses that they chose. They learn about the job from the options below, from a torchrun,
accelerate or deepspeed command, or from the variables of Slurm, MPI, PBS, LSF, Kubeflow or `TF_CONFIG`. For example:
`srun trainwire exec -- python train.py`."""

from __future__ import annotations

import argparse
import sys

from trainwire._cli.options import (
    add_gradient_options,
    add_host_options,
    add_network_options,
    add_on_wrong_option,
    apply_gradient_options,
    apply_on_wrong_option,
    command_words,
    flags_of,
    network_config,
    notify,
    seconds,
)
from trainwire._run.config import RENDEZVOUS_TIMEOUT_S, FailureConfig, RunConfig

NAME = "exec"
HELP = "keep your own launcher, and have trainwire choose its network"


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    add_host_options(parser, RENDEZVOUS_TIMEOUT_S)
    add_network_options(parser)
    add_gradient_options(parser, is_on_by_default=False)
    watching = parser.add_argument_group("watching")
    watching.add_argument("--name", help="a name for the run (default: made from the time)")
    watching.add_argument(
        "--storage-path", metavar="DIR", help="where the first host keeps the run (default: ~/trainwire_results)"
    )
    watching.add_argument(
        "--hang-timeout",
        type=seconds,
        metavar="SECONDS",
        help="kill the workers after this long without progress (default: only say why)",
    )
    add_on_wrong_option(watching)
    watching.add_argument("--no-watch", action="store_true", help="give no verdicts, and keep no run directory")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._supervisor.joined.execute import exec_command
    from trainwire._supervisor.joined.meeting import MeetingOptions

    if not (command := command_words(arguments.command)):
        raise ValueError("give a command, as in: trainwire exec -- torchrun ... train.py")
    if arguments.no_watch and arguments.hang_timeout:
        raise ValueError("--hang-timeout needs the watcher, which --no-watch turns off")
    if arguments.no_watch and arguments.on_wrong == "fail":
        raise ValueError("--on-wrong fail needs the watcher, which --no-watch turns off")
    limits = FailureConfig(hang_timeout_s=arguments.hang_timeout)
    config = RunConfig(arguments.name, arguments.storage_path, failure_config=limits)
    is_watched = sys.platform == "linux" and not arguments.no_watch
    apply_gradient_options(arguments)
    apply_on_wrong_option(arguments)
    try:
        exec_command(
            command,
            flags_of(arguments),
            MeetingOptions(arguments.backend, network_config(arguments), arguments.timeout),
            notify,
            config if is_watched else None,
            _watch_options(arguments),
        )
    except OSError as error:
        notify(str(error))
        return 127 if isinstance(error, FileNotFoundError) else 126


def _watch_options(arguments: argparse.Namespace) -> list[str]:
    given = {"name": arguments.name, "storage-path": arguments.storage_path, "hang-timeout": arguments.hang_timeout}
    given["on-wrong"] = arguments.on_wrong
    options = [f"--{name}={value}" for name, value in given.items() if value]
    return ["--no-watch"] if arguments.no_watch else options
