"""Parses the command line, and turns errors into exit codes."""

from __future__ import annotations

import argparse
import difflib
import os
import re
import sys
from collections.abc import Sequence

from trainwire import TrainingFailedError, __version__
from trainwire._cli import completion, doctor, execute, logs, plan, run, show, status
from trainwire._cli.common import notify
from trainwire._config.flags import in_flags

_TORCHRUN_FLAGS = {"--nproc-per-node": "--workers", "--nproc": "--workers", "--nnodes": "--workers-per-host"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trainwire", description="Multi-node training on addresses that were measured, not guessed."
    )
    parser.add_argument("--version", action="version", version=f"trainwire {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (run, execute, plan, doctor, status, logs, show, completion):
        own = commands.add_parser(command.NAME, help=command.HELP, description=command.__doc__, allow_abbrev=False)
        own.set_defaults(parser=own)
        command.add_to(own)
    return parser


def _guess(command: argparse.ArgumentParser, word: str) -> str:
    flags = re.findall(r"--[\w-]+", command.format_help())
    flag = word.partition("=")[0].replace("_", "-")
    close = difflib.get_close_matches(_TORCHRUN_FLAGS.get(flag, flag), flags, 1)
    return f" Did you mean {close[0]}?" if close else ""


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    completion.answer_shell(parser)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}.{_guess(arguments.parser, unknown[0])}")
    try:
        return int(arguments.run(arguments))
    except ValueError as error:
        notify(in_flags(str(error)))
        return 2
    except TrainingFailedError as error:
        print(in_flags(str(error)), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
