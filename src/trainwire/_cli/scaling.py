"""The options that say how many workers there are, and where they go."""

from __future__ import annotations

import argparse

from trainwire._cli.common import MAX_HOSTS, amount, seconds, whole_number
from trainwire._config import ENGINES, STRATEGIES, ScalingConfig


def add_scaling_options(parser: argparse.ArgumentParser, can_wait: bool = False) -> None:
    group = parser.add_argument_group("how many workers, and where")
    group.add_argument(
        "--workers",
        type=_size,
        metavar="N",
        help="the number of workers on all hosts together, or MIN:MAX to take as many as fit "
        "(default: 1; with --hosts or under Slurm, one for each GPU or host)",
    )
    group.add_argument("--cpus", type=amount, metavar="N", help="the number of CPUs for each worker")
    group.add_argument(
        "--gpus",
        type=amount,
        metavar="N",
        help="the number of GPUs for each worker (default: 0; on SSH hosts, Slurm or Ray, 1 if there are enough)",
    )
    group.add_argument(
        "--resource",
        type=_pair,
        action="append",
        default=[],
        metavar="NAME=AMOUNT",
        help="another resource that each worker needs: memory in bytes, or a custom resource of Ray's",
    )
    group.add_argument(
        "--strategy",
        type=str.upper,
        choices=STRATEGIES,
        default="PACK",
        help="use as few hosts as possible, as many as possible, exactly one, or one for each worker (default: PACK)",
    )
    group.add_argument(
        "--workers-per-host",
        type=whole_number(1, MAX_HOSTS),
        metavar="N",
        help="put exactly this many workers on each host",
    )
    add_exclude_option(group)
    group.add_argument("--exclude-head", action="store_true", help="keep workers off Ray's head node")
    group.add_argument("--accelerator-type", metavar="TYPE", help="use only Ray nodes with this GPU, such as A100")
    group.add_argument(
        "--label",
        type=_pair,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="use only Ray nodes with this label",
    )
    group.add_argument(
        "--engine",
        choices=ENGINES,
        help="where the hosts come from (default: ssh with --hosts, else a running Ray cluster, else a Slurm "
        "allocation, else this machine)",
    )
    if can_wait:
        group.add_argument(
            "--placement-timeout",
            type=seconds,
            metavar="SECONDS",
            help="how long to wait for enough hosts (default: 600)",
        )


def add_exclude_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--exclude", action="append", metavar="HOSTS", help="leave these hosts out, as in gpu3 or gpu[3-4],10.0.0.9"
    )


def scaling_config(arguments: argparse.Namespace) -> ScalingConfig:
    try:
        resources = {name: float(text) for name, text in arguments.resource}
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
        exclude_hosts=arguments.exclude,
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
