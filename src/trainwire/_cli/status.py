"""Says how a run stands, with each rank's host, address, device and last report. Without RUN, or given a folder of
runs, it lists the recent ones."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from trainwire._cli.detach import forward, record_of
from trainwire._cli.options import notify
from trainwire._cli.runs import add_run_options, log_of, say

NAME = "status"
HELP = "list recent runs, or say what each rank of one is doing"
_LISTED = 20


def add_to(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, "print the status as JSON", optional=True)
    parser.add_argument("--stacks", action="store_true", help="also show the line that each rank is running right now")
    parser.add_argument("--all", action="store_true", help=f"list every run, not only the last {_LISTED}")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._run.view.find import recent_logs, storage_folder

    if record := record_of(arguments):
        return forward(record, NAME, arguments)
    if arguments.name is None:
        if arguments.stacks:
            raise ValueError("--stacks needs a run; `trainwire status` lists them")
        storage = storage_folder(arguments.storage_path)
        if arguments.storage_path and not os.path.isdir(storage):
            raise ValueError(f"--storage-path: there is no folder {storage}")
        return _list(storage, arguments)
    try:
        log = log_of(arguments)
    except ValueError:
        if arguments.stacks or not recent_logs(storage := storage_folder(arguments.name)):
            raise
        return _list(storage, arguments)
    return _describe(log, arguments)


def _describe(log: Path, arguments: argparse.Namespace) -> int:
    from trainwire._run.view import documents, words
    from trainwire._run.view.history import History, NoAnswerError, ask_for_stacks
    from trainwire._run.view.screen import Palette
    from trainwire._run.view.text import render_status

    history, stacks = History(log).catch_up(), None
    if not arguments.json:
        say(render_status(history, Palette.of(sys.stdout)))
    try:
        stacks = ask_for_stacks(history) if arguments.stacks else None
    except NoAnswerError as error:
        notify(words.inert(str(error)))
    if arguments.json:
        say(documents.to_json("run", documents.in_full(history) | ({"stacks": stacks.ranks} if stacks else {})))
    elif stacks:
        say("\n" + words.inert(stacks.text))
    return 1 if arguments.stacks and not stacks else 0


def _list(storage: Path, arguments: argparse.Namespace) -> int:
    from trainwire._net.explain.words import listing
    from trainwire._run.view import documents
    from trainwire._run.view.find import name_of, recent_logs
    from trainwire._run.view.history import glance
    from trainwire._run.view.text import render_list
    from trainwire._supervisor.detached_record import detached_names

    logs = recent_logs(storage)
    runs = {log: glance(log) for log in (logs if arguments.all else logs[:_LISTED])}
    if arguments.json:
        say(documents.to_json("runs", {"runs": [documents.listed(log, run) for log, run in runs.items()]}))
    elif runs:
        say(render_list([(name_of(log, storage), run) for log, run in runs.items()]))
    else:
        say(f"No runs in {storage}. For runs stored elsewhere, give --storage-path.")
    if len(runs) < len(logs):
        notify(f"--all lists {len(logs) - len(runs)} more")
    if elsewhere := detached_names():
        notify(f"detached on other hosts: {listing(elsewhere)}")
    return 0
