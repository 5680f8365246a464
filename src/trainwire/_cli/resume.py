"""Starts a run again, with the command, the options and the code that it had, even if you have edited the folder since.
Options of `trainwire run` may follow the name, and replace the earlier ones. For example: `trainwire resume big
--detach --hosts gpu3,gpu4`."""

from __future__ import annotations

import argparse
import os
import sys

from trainwire._cli.options import without_options
from trainwire._cli.runs import add_run_options, client_files_of, log_of, record_of

NAME = "resume"
HELP = "start a run again, with its own command and code"
_HOSTS = ("--hosts", "--hostfile", "--engine")


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN [options of run]"
    add_run_options(parser)
    parser.add_argument("--detach", action="store_true", help="return once the workers have started")
    parser.add_argument("more", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._run.storage.files import name_of
    from trainwire._run.view.find import storage_folder
    from trainwire._run.view.history import History
    from trainwire._supervisor.project.start import StartRecord

    parser, more = arguments.main_parser, arguments.more + ["--detach"] * arguments.detach
    asked = parser.parse_args(["run", *more])
    if asked.command or asked.name:
        raise ValueError("a run is resumed under its own name, with its own command. For others, use `trainwire run`.")
    arguments.storage_path = arguments.storage_path or asked.storage_path
    home = client_files_of(arguments)
    if not (start := StartRecord.load(home)):
        raise ValueError(
            "this run's command was not kept: it was a trainer's, was started on each host, or is from an earlier "
            "release. Start it again as you did then, under the same name."
        )
    if start.lacks_secret:
        raise ValueError("this run's command held a secret, which was not kept. Type it again, with the same --name.")
    options = list(map(name_of, start.options))
    if asked.hosts or asked.hostfile or asked.engine:
        options = without_options(options, _HOSTS)
    if detached := record_of(arguments):
        place = [f"--name={detached.name}"]
    else:
        name, default = History(log_of(arguments)).catch_up().latest.start.name, storage_folder(None)
        place = [f"--name={name}"]
        # The directory may have been moved. One of another name is the working copy of remote storage.
        if str(home).endswith(os.sep + name) and ("--storage-path" in " ".join(options) or home != default / name):
            place.append(f"--storage-path={str(home).removesuffix(name)}")
    try:
        os.chdir(name_of(start.root))
    except OSError as error:
        raise ValueError(f"cannot enter the run's folder {name_of(start.root)}: {error.strerror}") from None
    os.environ.update(start.variables)
    given = [f"--env={name}" for name in start.given if name not in (one.partition("=")[0] for one in asked.env)]
    os.environ.update({name: value for name, value in start.given.items() if value is not None})
    words = ["run", *options, *given, *more, *place, f"--code-from={home}", "--", *map(name_of, start.command)]
    sys.argv[1:] = words  # which the run records
    repeated = parser.parse_args(words)
    repeated.words = words
    return int(repeated.run(repeated))
