"""Runs an unmodified torchrun-style or TF_CONFIG-style script on several workers: on this machine, or on the Ray
cluster in RAY_ADDRESS."""

from __future__ import annotations

import argparse
import os

from trainwire._cli.common import MAX_HOSTS, add_network_options, command_words, network_config, whole_number
from trainwire._config import ENGINES, STRATEGIES, RunConfig, ScalingConfig

NAME = "run"
HELP = "run a training script on this machine or on Ray"


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--workers", type=whole_number(1, MAX_HOSTS), default=1, metavar="N", help="default: 1")
    parser.add_argument("--cpus", type=float, metavar="C", help="CPUs for each worker")
    parser.add_argument("--gpus", type=float, default=0, metavar="G", help="GPUs for each worker (default: none)")
    parser.add_argument("--strategy", choices=STRATEGIES, default="PACK", help="placement on Ray (default: PACK)")
    parser.add_argument("--engine", choices=ENGINES, help="default: ray if RAY_ADDRESS is set")
    parser.add_argument("--name", help="the run's name")
    parser.add_argument("--storage-path", metavar="DIR", help="default: ~/trainwire_results")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    volume = parser.add_mutually_exclusive_group()
    for level, meaning in (("quiet", "say only what goes wrong"), ("verbose", "also list phases and every report")):
        volume.add_argument(
            f"-{level[0]}", f"--{level}", dest="verbosity", action="store_const", const=level, help=meaning
        )
    add_network_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._control.console import VERBOSITY_VARIABLE
    from trainwire._control.run import run_job
    from trainwire._script_job import script_job

    if not (words := command_words(arguments.command)):
        raise ValueError("give a script, as in: trainwire run --workers 2 train.py")
    if arguments.verbosity:
        os.environ[VERBOSITY_VARIABLE] = arguments.verbosity
    scaling = ScalingConfig(
        num_workers=arguments.workers,
        use_gpu=arguments.gpus > 0,
        resources_per_worker={"GPU": arguments.gpus, **({} if arguments.cpus is None else {"CPU": arguments.cpus})},
        placement_strategy=arguments.strategy,
    )
    config = RunConfig(
        arguments.name, arguments.storage_path, engine=arguments.engine, network=network_config(arguments)
    )
    run_job(script_job(words[0], arguments.is_module, words[1:], arguments.backend), scaling, config)
    return 0
