"""Prints the code that makes a shell complete commands, options and run names. For bash, put
`eval "$(trainwire completion bash)"` in its start-up file, and likewise for zsh. For fish, pipe it to `source`."""

from __future__ import annotations

import argparse
import os

NAME = "completion"
HELP = "set up tab completion for your shell"


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell that you use")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["trainwire"], shell=arguments.shell))
    return 0


def answer_shell(parser: argparse.ArgumentParser) -> None:
    """Exits, if the shell started this process only to complete a word."""
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(parser, always_complete_options=False)
