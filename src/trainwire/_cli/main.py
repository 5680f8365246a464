"""Parses the command line, completes it for a shell, and turns errors into exit codes."""

from __future__ import annotations

import argparse
import difflib
import logging
import opcode
import os
import re
import sys
from collections.abc import Callable, Sequence

from trainwire import TrainingFailedError, __version__
from trainwire._cli import detach, doctor, execute, explain, plan, prometheus, results, resume, run, status
from trainwire._cli.options import notify
from trainwire._debug import DEBUG_VARIABLE, start_debug_log_if_asked
from trainwire._run.config.checks import advice_in_flags

_log = logging.getLogger(__name__)

# For `plan`, which does not take torchrun's flags.
_TORCHRUN_FLAGS = {"--nproc-per-node": "--workers", "--nproc": "--workers", "--nnodes": "--workers-per-host"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trainwire",
        description="Runs PyTorch, TensorFlow and JAX training on several machines, and says why when it cannot.",
        epilog="To begin, try `trainwire run --workers 2 train.py`. `trainwire COMMAND --help` explains each command.",
    )
    parser.add_argument("--version", action="version", version=f"trainwire {__version__}")
    _add_debug_option(parser)
    parser.set_defaults(main_parser=parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, brief: str, add_to: Callable[[argparse.ArgumentParser], None], text: str | None = None) -> None:
        """Without `text`, the command is described by the docstring of the function that runs it."""
        own = commands.add_parser(name, help=brief, allow_abbrev=False)
        own.set_defaults(parser=own)
        _add_debug_option(own)
        add_to(own)
        own.description = text or own.get_default("run").__doc__

    for module in (run, execute, plan, doctor):
        add(module.NAME, module.HELP, module.add_to, module.__doc__)
    add("status", "list recent runs, or say what each rank of one is doing", status.add_status)
    add("why", "say why a run is stuck, slow or wrong", status.add_why)
    add("logs", "print a run's output", status.add_logs)
    add("show", "sum up a run or compare runs, as text or as a web page", status.add_show)
    add(prometheus.NAME, prometheus.HELP, prometheus.add_to, prometheus.__doc__)
    add("attach", "follow a detached run until it ends", detach.add_attach)
    add("stop", "end a run, such as a detached one", detach.add_stop)
    add(resume.NAME, resume.HELP, resume.add_to, resume.__doc__)
    add("pull", "fetch what a run has written on other hosts", results.add_pull)
    add("clean", "say what runs use on each host, and remove it", results.add_clean)
    add(explain.NAME, explain.HELP, explain.add_to, explain.__doc__)
    add("completion", "set up tab completion for your shell", _add_completion)
    return parser


def _add_debug_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--debug",
        action="store_true",
        default=argparse.SUPPRESS,
        help="print each thing that trainwire does, for a bug report",
    )


def _is_refusal(error: ValueError) -> bool:
    """trainwire raises ValueError only to refuse its input. One out of a library or a built-in is a bug."""
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    if not place or not place.tb_frame.f_globals.get("__name__", "").startswith("trainwire."):
        return False
    return place.tb_frame.f_code.co_code[place.tb_lasti] == opcode.opmap["RAISE_VARARGS"]


def _guess(command: argparse.ArgumentParser, word: str) -> str:
    flags = re.findall(r"--[\w-]+", command.format_help())
    flag = word.partition("=")[0].replace("_", "-")
    close = difflib.get_close_matches(_TORCHRUN_FLAGS.get(flag, flag), flags, 1)
    return f" Did you mean {close[0]}?" if close else ""


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    _answer_shell(parser)
    words = list(sys.argv[1:] if argv is None else argv)
    if not words:
        parser.print_help(sys.stderr)
        return 2
    if words[0].endswith(".py"):
        parser.error(f"a command comes first. Did you mean `trainwire run {words[0]}`?")
    arguments, unknown = parser.parse_known_args(words)
    arguments.words = words
    if unknown:
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}.{_guess(arguments.parser, unknown[0])}")
    if "debug" in arguments:
        os.environ[DEBUG_VARIABLE] = "1"  # for the workers too
    start_debug_log_if_asked()
    _log.debug("%s %s, Python %s at %s", arguments.parser.prog, __version__, sys.version.split()[0], sys.executable)
    try:
        with advice_in_flags():
            return int(arguments.run(arguments))
    except ValueError as error:
        if not _is_refusal(error):
            raise
        _log.debug("refused here", exc_info=True)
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


def _add_completion(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell that you use")
    parser.set_defaults(run=_completion)


def _completion(arguments: argparse.Namespace) -> int:
    """Prints the code that makes a shell complete commands, options and run names. For bash, put `eval "$(trainwire
    completion bash)"` in its start-up file, and likewise for zsh. For fish, pipe it to `source`."""
    from argcomplete.shell_integration import shellcode

    print(shellcode(["trainwire"], shell=arguments.shell))
    return 0


def _answer_shell(parser: argparse.ArgumentParser) -> None:
    """Exits, if the shell started this process only to complete a word."""
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(parser, always_complete_options=False)
