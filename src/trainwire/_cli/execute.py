"""Runs your own launcher on the best network. Start it on every host: the copies meet, measure the network, and then
run COMMAND on the addresses that they chose. They learn about the job from the options below, from a torchrun,
accelerate or deepspeed command, or from the variables of Slurm, MPI, PBS, LSF, Kubeflow or `TF_CONFIG`. For example:
`srun trainwire exec -- python train.py`."""

from __future__ import annotations

import argparse

from trainwire._cli.common import add_host_options, add_network_options, command_words, flags_of, network_config, notify
from trainwire._config import RENDEZVOUS_TIMEOUT_S

NAME = "exec"
HELP = "keep your own launcher, and have trainwire choose its network"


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
