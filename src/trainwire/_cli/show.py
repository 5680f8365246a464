"""Sums up a run. With --html it also writes one self-contained page: metric plots, the timeline, failures, the
placement and the network."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from trainwire._cli.detach import forward, record_of
from trainwire._cli.runs import add_run_options, check_page_path, log_of, say, write_page

NAME = "show"
HELP = "sum up a run, as text or as a web page"


def add_to(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, "print the summary as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a web page with plots")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._run.view import documents
    from trainwire._run.view.history import History
    from trainwire._run.view.screen import Palette
    from trainwire._run.view.text import render_summary

    if record := record_of(arguments):
        return forward(record, NAME, arguments)
    check_page_path(arguments.html)
    history = History(log_of(arguments)).catch_up()
    if arguments.html:
        from trainwire._run.view.page import run_page

        write_page(arguments.html, run_page(history))
    if arguments.json:
        ranges = documents.metric_ranges(history.curves)
        say(documents.to_json("run", documents.in_full(history) | {"metric_ranges": ranges}))
    else:
        say(render_summary(history, Palette.of(sys.stdout)))
    return 0
