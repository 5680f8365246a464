"""Says why a run is stuck or slow: the present verdict for a live run, and the last one for a run that has ended.
Given a copy of a run's `stuck.json`, it works the verdict out again from the records in it."""

from __future__ import annotations

import argparse
from pathlib import Path

from trainwire._cli.detach import forward, record_of
from trainwire._cli.runs import add_run_options, log_of, say

NAME = "why"
HELP = "say why a run is stuck or slow"


def add_to(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, "print the verdict as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._run.view import documents, why, words
    from trainwire._run.view.history import BULK, History

    if record := record_of(arguments):
        return forward(record, NAME, arguments)
    given = Path(arguments.name).expanduser()
    if given.is_file() and given.suffix != ".jsonl":
        answer = why.replayed(given)
    else:
        answer = why.of_run(History(log_of(arguments)).catch_up(skim=BULK).latest)
    say(documents.to_json("why", answer) if arguments.json else words.inert(answer["text"]))
    return 0
