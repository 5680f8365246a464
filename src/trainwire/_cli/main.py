"""Parses the command line, and turns errors into exit codes."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from trainwire import TrainingFailedError, __version__
from trainwire._cli import completion, doctor, execute, logs, plan, run, show, status
from trainwire._cli.common import notify


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trainwire", description="Multi-node training on addresses that were measured, not guessed."
    )
    parser.add_argument("--version", action="version", version=f"trainwire {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (run, execute, plan, doctor, status, logs, show, completion):
        command.add_to(
            commands.add_parser(command.NAME, help=command.HELP, description=command.__doc__, allow_abbrev=False)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    completion.answer_shell(parser)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except ValueError as error:
        notify(str(error))
        return 2
    except TrainingFailedError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
