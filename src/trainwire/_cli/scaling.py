"""The options that say how many workers there are, and where they go."""

from __future__ import annotations

import argparse

from trainwire._cli.common import MAX_HOSTS, seconds, whole_number
from trainwire._config import ENGINES, STRATEGIES, ScalingConfig


def add_scaling_options(parser: argparse.ArgumentParser, can_wait: bool = False) -> None:
    group = parser.add_argument_group("placement")
    group.add_argument(
        "--workers",
        type=_size,
        metavar="N",
        help="or MIN:MAX, for elastic (default: 1; with --hosts, one for each GPU or host)",
    )
    group.add_argument("--cpus", type=float, metavar="C", help="CPUs for each worker")
    group.add_argument("--gpus", type=float, metavar="G", help="GPUs for each worker (default: none; with --hosts, 1)")
    group.add_argument("--resource", type=_pair, action="append", default=[], metavar="NAME=AMOUNT", help="for each")
    group.add_argument("--strategy", type=str.upper, choices=STRATEGIES, default="PACK", help="default: PACK")
    group.add_argument("--workers-per-host", type=whole_number(1, MAX_HOSTS), metavar="N")
    group.add_argument("--exclude-head", action="store_true", help="keep workers off Ray's head")
    group.add_argument("--accelerator-type", metavar="TYPE", help="as Ray names it, such as A100")
    group.add_argument("--label", type=_pair, action="append", default=[], metavar="KEY=VALUE", help="a host's label")
    group.add_argument(
        "--engine", choices=ENGINES, help="default: ray if ray.init() would find a cluster, slurm in a job"
    )
    if can_wait:
        group.add_argument("--placement-timeout", type=seconds, metavar="S", help="how long to wait for room")


def scaling_config(arguments: argparse.Namespace) -> ScalingConfig:
    try:
        resources = {name: float(amount) for name, amount in arguments.resource}
    except ValueError as error:
        raise ValueError(f"--resource: {error}") from None
    resources = {"GPU": arguments.gpus or 0, **({} if arguments.cpus is None else {"CPU": arguments.cpus}), **resources}
    return ScalingConfig(
        num_workers=arguments.workers or arguments.workers_per_host or 1,
        use_gpu=resources["GPU"] > 0,
        resources_per_worker=resources,
        placement_strategy=arguments.strategy,
        accelerator_type=arguments.accelerator_type,
        label_selector=dict(arguments.label) or None,
        exclude_head=arguments.exclude_head,
        workers_per_host=arguments.workers_per_host,
        placement_timeout_s=getattr(arguments, "placement_timeout", None),
    )


def left_open(arguments: argparse.Namespace) -> list[str]:
    """What a list of hosts may decide."""
    return [name for name in ("workers", "gpus") if getattr(arguments, name) is None]


def _size(text: str) -> int | tuple[int, int]:
    least, colon, most = text.partition(":")
    parse = whole_number(1, MAX_HOSTS)
    return (parse(least), parse(most)) if colon else parse(least)


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} has no NAME=")
    return name, value
