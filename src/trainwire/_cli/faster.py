"""The options for how DDP's gradients are added up."""

from __future__ import annotations

import argparse
import os

from trainwire._boot._trainwire_ddp import settings
from trainwire._cli.common import whole_number


def add_gradient_options(parser: argparse.ArgumentParser, is_on_by_default: bool) -> None:
    group = parser.add_argument_group("gradients of PyTorch's DDP")
    group.add_argument(
        "--fast-ddp",
        action=argparse.BooleanOptionalAction,
        help="on Gloo, add gradients in shared memory within a host, and send one copy between hosts "
        f"(default: {'on' if is_on_by_default else 'off'})",
    )
    fewer_bytes = group.add_mutually_exclusive_group()
    fewer_bytes.add_argument(
        "--compress",
        type=str.lower,
        choices=settings.COMPRESSIONS,
        help="compress gradients between hosts, for a slow link; this changes the results (default: none)",
    )
    fewer_bytes.add_argument(
        "--sync-every",
        type=whole_number(1, 1_000_000),
        metavar="N",
        help="let each host train alone for N steps at a time, for a slow link; this changes the results (default: 1)",
    )


def apply_gradient_options(arguments: argparse.Namespace) -> None:
    """They travel as variables."""
    os.environ.update(settings.as_variables(arguments.fast_ddp, arguments.compress, arguments.sync_every))
    settings.from_environment(os.environ)  # refuses a malformed one before anything starts
