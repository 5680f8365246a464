"""Runs an unmodified torchrun-style or TF_CONFIG-style script on several workers: on this machine, or on the Ray
cluster in RAY_ADDRESS."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from trainwire._cli.common import MAX_HOSTS, add_network_options, command_words, network_config, whole_number
from trainwire._config import ENGINES, STRATEGIES, RunConfig, ScalingConfig

if TYPE_CHECKING:
    from trainwire._worker.specs import Framework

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
    add_network_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._control.pickling import pack_function
    from trainwire._control.run import run_job
    from trainwire._worker.process import Job
    from trainwire._worker.script import run_module, run_script

    if not (words := command_words(arguments.command)):
        raise ValueError("give a script, as in: trainwire run --workers 2 train.py")
    target, *rest = words
    if not arguments.is_module and not Path(target).is_file():
        hint = " Leave out `python`: give the script itself." if target.startswith("python") else ""
        raise ValueError(f"there is no script {target}.{hint}")
    folder = Path.cwd() if arguments.is_module else Path(target).resolve().parent
    sys.path.insert(0, str(folder))
    source = _module_source(target) if arguments.is_module else Path(target)

    resources = {"GPU": arguments.gpus, **({} if arguments.cpus is None else {"CPU": arguments.cpus})}
    scaling = ScalingConfig(
        num_workers=arguments.workers,
        use_gpu=arguments.gpus > 0,
        resources_per_worker=resources,
        placement_strategy=arguments.strategy,
    )
    config = RunConfig(
        arguments.name, arguments.storage_path, engine=arguments.engine, network=network_config(arguments)
    )
    function = (
        functools.partial(run_module, target, rest)
        if arguments.is_module
        else functools.partial(run_script, str(source.resolve()), rest)
    )
    run_job(Job(_framework(source, arguments.backend), pack_function(function, None), str(folder)), scaling, config)
    return 0


def _module_source(name: str) -> Path:
    """Found without importing the module's package, which may import a framework."""
    top, *inner = name.split(".")
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    if spec is None:
        raise ValueError(f"there is no module {name}.")
    if not spec.submodule_search_locations:
        return Path(spec.origin or top)
    path = Path(next(iter(spec.submodule_search_locations)), *inner)
    return path / "__main__.py" if path.is_dir() else path.with_suffix(".py")


def _framework(source: Path, backend: str | None) -> Framework:
    from trainwire._launchers.scripts import imported_frameworks, read_script
    from trainwire.tensorflow._framework import Tensorflow
    from trainwire.tensorflow._keras_version import check_keras, keras_use_in_script
    from trainwire.torch._framework import Torch

    text = read_script(source)
    imported = {"tensorflow" if backend == "grpc" else "torch"} if backend else imported_frameworks(text)
    if imported == {"tensorflow"} or (not imported and not importlib.util.find_spec("torch")):
        check_keras(use := keras_use_in_script(text))
        return Tensorflow(use, preload="")
    return Torch(backend, makes_group=False, writes_tf_config=imported != {"torch"})
