"""Prints what a run's workers printed, and what trainwire said."""

from __future__ import annotations

import argparse
import sys

from trainwire._cli.detach import forward, record_of
from trainwire._cli.options import MAX_HOSTS, notify, whole_number
from trainwire._cli.runs import add_run_options, log_of, say

NAME = "logs"
HELP = "print a run's output"
_MAX_TAIL = 10**9


def add_to(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, "print the log's events, one JSON object on each line")
    parser.add_argument(
        "--rank",
        type=whole_number(0, MAX_HOSTS),
        action="append",
        default=[],
        metavar="R",
        help="print only this rank's output; may be repeated",
    )
    parser.add_argument(
        "-n", "--tail", type=whole_number(0, _MAX_TAIL), metavar="N", help="begin with the last N lines, not the first"
    )
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the run ends")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._run.view import words
    from trainwire._run.view.history import History, transcript

    if record := record_of(arguments):
        return forward(record, NAME, arguments)
    history, warned = History(log_of(arguments)), False
    for line in transcript(history, set(arguments.rank), arguments.follow, arguments.json, arguments.tail):
        if line is not None:
            say(line, flush=False)
            continue
        sys.stdout.flush()
        if not warned and (warned := history.latest.state in ("dead", "unknown")):
            notify(words.inert(f"the driver: {words.driver(history.latest)}"))
    if history.damaged_lines:
        notify(f"damaged lines skipped: {history.damaged_lines}")
    return 0
