"""Says why a run is stuck or slow: the present verdict for a live run, and the last one for a run that has ended.
Given a copy of a run's `stuck.json`, it works the verdict out again from the records in it."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainwire._cli.detach import forward, record_of
from trainwire._cli.runs import add_run_options, log_of, say

if TYPE_CHECKING:
    from trainwire._run.view.state import RunState

NAME = "why"
HELP = "say why a run is stuck or slow"
_NOT_YET = "There is no verdict yet. One on speed needs about 10 seconds of steps."
_NEVER = "There is no verdict: the run was not stuck when it ended, and too few steps were seen to judge its speed."


def add_to(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, "print the verdict as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainwire._run.view import documents, words
    from trainwire._run.view.history import History

    if record := record_of(arguments):
        return forward(record, NAME, arguments)
    given = Path(arguments.name).expanduser()
    if given.is_file() and given.suffix != ".jsonl":
        answer = _replayed(given)
    else:
        answer = _of_run(History(log_of(arguments)).catch_up().latest)
    say(documents.to_json("why", answer) if arguments.json else words.inert(answer["text"]))
    return 0


def _of_run(run: RunState) -> dict[str, Any]:
    from trainwire._run.view.documents import steps_fields, stuck_fields

    answer: dict[str, Any] = {"name": run.start.name, "state": run.state}
    if run.stuck:
        return answer | {"verdict": "stuck"} | stuck_fields(run.stuck)
    if run.steps:
        answer |= {"verdict": "fine" if run.steps.cause == "fine" else "slow"} | steps_fields(run.steps)
    else:
        answer |= {"verdict": None, "text": _NOT_YET if run.may_be_live else _NEVER}
    if failure := run.error.partition("\n")[0]:
        answer["text"] += f"\nThe run failed: {failure}"
    return answer


def _replayed(file: Path) -> dict[str, Any]:
    from trainwire._diagnosis import stuck

    try:
        verdict = stuck.analyse(stuck.load(file))
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    fields = {"cause": verdict.cause, "ranks": verdict.ranks, "place": verdict.place, "certain": verdict.is_certain}
    return {"verdict": "stuck", **fields, "text": stuck.render(verdict)}
