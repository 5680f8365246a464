"""The commands for what runs leave on their hosts: `pull` fetches it, and `clean` removes it."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trainwire._cli.options import notify
from trainwire._cli.runs import add_run_options, client_files_of, say, storage_of

if TYPE_CHECKING:
    from trainwire._supervisor.project.results_record import ResultsRecord


def add_pull(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    parser.add_argument("paths", nargs="*", metavar="PATH", help="only this file or folder, as the job names it")
    parser.set_defaults(run=_pull)


def _pull(arguments: argparse.Namespace) -> int:
    """Fetches what a live or ended run has written in its project's folder on other hosts, into that folder here. It
    overwrites no file of yours, goes on where a break has left it, and fetches nothing that is here already."""
    from trainwire._supervisor.project.results_record import ResultsRecord

    if not (record := ResultsRecord.load(client_files_of(arguments))):
        notify("there is nothing to pull: the run has worked in the folder in which it was started, or has not begun")
        return 0
    paths = [os.path.relpath(path, record.folder) if os.path.isabs(path) else path for path in arguments.paths]
    return 0 if _fetch(record, list(map(os.path.normpath, paths)), math.inf, says_if_none=True) else 1


def pull_at_end(home: Path) -> None:
    """As an attached run does."""
    from trainwire._errors import ControllerError
    from trainwire._supervisor.project.pulling import limit_bytes
    from trainwire._supervisor.project.results_record import ResultsRecord

    try:
        if record := ResultsRecord.load(home):
            _fetch(record, (), limit_bytes(record.folder), says_if_none=False)
    except (ControllerError, OSError) as error:
        notify(f"warning: {error}")


def _fetch(record: ResultsRecord, paths: Sequence[str], limit: float, says_if_none: bool) -> bool:
    """Returns whether all has come that was asked for."""
    from trainwire._net.explain.words import listing
    from trainwire._run.view.console import Console
    from trainwire._supervisor.project.pulling import pull, reaching

    if not record.folder.is_dir():
        raise ValueError(f"the run's project folder, {record.folder}, is gone. Make it again to pull into it.")
    with contextlib.closing(Console()) as console:
        with reaching(record.hosts, record.python, record.slurm_job, console.notify) as (hosts, away):
            pulled = pull(record.home, hosts, console, paths, limit) if hosts else None
        lines = [f"warning: cannot reach {listing([host.name for host in away])}"] if away else []
        lines += pulled.lines() if pulled else []
    for line in lines or [f"nothing is new; the results are in {record.folder}"] * says_if_none:
        notify(line)
    return bool(pulled and not pulled.changed and not away)


def add_clean(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="RUN", help="remove these runs' folders from their hosts")
    parser.add_argument("--all", action="store_true", help="do that for every run that has ended")
    parser.add_argument("--cache", action="store_true", help="remove the files that hosts keep to save sending them")
    parser.add_argument("--force", action="store_true", help="also remove results that have not come home")
    parser.add_argument("--hosts", metavar="LIST", help="also look on these hosts, over SSH")
    parser.add_argument(
        "--storage-path", metavar="DIR", help="the folder in which runs are kept (default: ~/trainwire_results)"
    )
    parser.set_defaults(run=_clean)


def _clean(arguments: argparse.Namespace) -> int:
    """Says how much room each run takes, here and on each host. It removes only what you ask for, and never a folder
    that is in use. One with results that have not come home stays unless you force it. Run directories stay."""
    from trainwire._agent.results import size_of
    from trainwire._net.explain.render import table
    from trainwire._net.explain.words import printable
    from trainwire._run.config.hosts import parse_hosts
    from trainwire._run.view.find import name_of, recent_logs
    from trainwire._run.view.words import size
    from trainwire._supervisor.detached_record import client_folder, detached_names
    from trainwire._supervisor.project.cleaning import Removal, clean
    from trainwire._supervisor.project.results_record import ResultsHost, ResultsRecord

    storage = storage_of(arguments)
    asked = [client_files_of(argparse.Namespace(**vars(arguments), name=name)) for name in arguments.names]
    logs = [] if asked else recent_logs(storage)
    homes = asked or [*(log.parent for log in logs), *map(client_folder, detached_names())]
    records = list(filter(None, map(ResultsRecord.load, homes)))
    more = (
        [ResultsHost("ssh", str(host), host.name) for host in parse_hosts(arguments.hosts, "--hosts")]
        if arguments.hosts
        else []
    )
    wanted = {record.workspace for record in records} if asked else None if arguments.all else set()
    uses, away = clean(records, more, Removal(wanted, arguments.cache, arguments.force), notify)
    rows = [["here", name_of(log, storage), size(size_of(log.parent)), "the run directory"] for log in logs]
    rows += [[use.host, use.what, size(use.size), use.state] for use in uses if not asked or use.is_asked_for]
    say(printable(table([["host", "run", "size", "state"], *rows])) if rows else "Nothing is kept on other hosts.")
    if kept := [use for use in uses if use.is_asked_for and not use.is_removed]:
        fetch = f"`trainwire pull {shlex.quote(kept[0].what)}` fetches results, and --force removes them"
        notify(f"{len(kept)} of those were not removed. {fetch}")
    if away:
        notify(f"warning: cannot reach {', '.join(away)}")
    return 1 if kept or away else 0
