"""Run on every host: the copies meet, measure the network, and then become COMMAND, pinned to the best addresses.
The job is read from the flags; a torchrun, accelerate or deepspeed command; TF_CONFIG; or the variables of mpirun,
Slurm, PBS, LSF or Kubeflow."""

from __future__ import annotations

import argparse

from trainwire._cli.common import add_host_options, add_network_options, command_words, flags_of, network_config, notify
from trainwire._config import RENDEZVOUS_TIMEOUT_S

NAME = "exec"
HELP = "run your own launcher's command on measured addresses"


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    add_host_options(parser, RENDEZVOUS_TIMEOUT_S)
    add_network_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._rendezvous.hold import Wishes
    from trainwire._rendezvous.pinning import exec_command

    if not (command := command_words(arguments.command)):
        raise ValueError("give a command, as in: trainwire exec -- torchrun ... train.py")
    try:
        exec_command(
            command,
            flags_of(arguments),
            Wishes(arguments.backend, network_config(arguments), arguments.timeout),
            notify,
        )
    except OSError as error:
        notify(str(error))
        return 127 if isinstance(error, FileNotFoundError) else 126
