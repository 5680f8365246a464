"""Runs an unmodified torchrun-style or TF_CONFIG-style script on several workers: on this machine, or on the Ray
cluster that ray.init() would find."""

from __future__ import annotations

import argparse
import os

from trainwire._cli.common import add_network_options, add_tunnel_option, command_words, network_config, notify, seconds
from trainwire._cli.detach import detach
from trainwire._cli.hosts import add_ssh_options, host_settings
from trainwire._cli.scaling import add_scaling_options, left_open, scaling_config
from trainwire._cli.torchrun_flags import add_torchrun_options
from trainwire._config import FailureConfig, RunConfig
from trainwire._errors import PreemptionError

NAME = "run"
HELP = "run a training script on this machine, over SSH or on Ray"


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--name", help="the run's name")
    parser.add_argument("--storage-path", metavar="DIR", help="default: ~/trainwire_results")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("--detach", action="store_true", help="return once the workers train, and leave them going")
    volume = parser.add_mutually_exclusive_group()
    for level, meaning in (("quiet", "say only what goes wrong"), ("verbose", "also list phases and every report")):
        volume.add_argument(
            f"-{level[0]}", f"--{level}", dest="verbosity", action="store_const", const=level, help=meaning
        )
    parser.add_argument("--max-restarts", "--max_restarts", type=int, metavar="N", help="-1 for no limit (default: 0)")
    parser.add_argument("--hang-timeout", type=seconds, metavar="S", help="count so long without progress as a failure")
    parser.add_argument(
        "--outage-timeout",
        type=seconds,
        default=FailureConfig.outage_timeout_s,
        metavar="S",
        help="how long to wait for a silent host or network that nothing can replace (default: %(default)g)",
    )
    add_scaling_options(parser, can_wait=True)
    add_ssh_options(parser)
    add_torchrun_options(parser)
    add_network_options(parser)
    add_tunnel_option(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._cli.joined import run_script
    from trainwire._supervisor.context import Inputs
    from trainwire._view.console import VERBOSITY_VARIABLE

    if not (words := command_words(arguments.command)):
        raise ValueError("give a script, as in: trainwire run --workers 2 train.py")
    if arguments.verbosity:
        os.environ[VERBOSITY_VARIABLE] = arguments.verbosity
    scaling = scaling_config(arguments)
    config = RunConfig(
        arguments.name,
        arguments.storage_path,
        failure_config=FailureConfig(
            arguments.max_restarts or 0,
            hang_timeout_s=arguments.hang_timeout,
            outage_timeout_s=arguments.outage_timeout,
        ),
        network=network_config(arguments),
        **host_settings(arguments),
    )
    if arguments.detach:
        return detach(arguments, scaling, config)
    try:
        run_script(arguments, words, scaling, config, Inputs(left_open=left_open(arguments)))
    except PreemptionError as error:
        notify(str(error))
        return os.EX_TEMPFAIL  # by which a batch script knows to requeue its job
    return 0
