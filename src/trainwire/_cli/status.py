"""The commands that say how a run stands or stood: `status`, `why`, `logs` and `show`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainwire._cli.options import MAX_HOSTS, notify, whole_number
from trainwire._cli.runs import (
    add_run_options,
    check_page_path,
    forward,
    log_of,
    record_of,
    say,
    storage_of,
    write_page,
)

if TYPE_CHECKING:
    from trainwire._run.view.state import RunState

_LISTED = 20
_ASKED_AT_ONCE = 8  # by default, sshd begins to drop logins when 10 are under way
_NOT_YET = "There is no verdict yet. One on speed needs about 10 seconds of steps."
_NEVER = "There is no verdict: the run was not stuck when it ended, and too few steps were seen to judge its speed."
_MAX_TAIL = 10**9


def add_status(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, "print the status as JSON", optional=True)
    parser.add_argument("--stacks", action="store_true", help="also show the line that each rank is running right now")
    parser.add_argument("--all", action="store_true", help=f"list every run, not only the last {_LISTED}")
    parser.set_defaults(run=_status)


def _status(arguments: argparse.Namespace) -> int:
    """Says how a run stands, with each rank's host, address, device and last report. Without RUN, or given a folder of
    runs, it lists the recent ones."""
    from trainwire._run.view.find import recent_logs, storage_folder

    if record := record_of(arguments):
        return forward(record, "status", arguments)
    if arguments.name is None:
        if arguments.stacks:
            raise ValueError("--stacks needs a run; `trainwire status` lists them")
        return _list(storage_of(arguments), arguments)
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
    from concurrent.futures import ThreadPoolExecutor

    from trainwire._run.view import documents
    from trainwire._run.view.find import name_of, recent_logs
    from trainwire._run.view.history import glance
    from trainwire._run.view.text import render_list
    from trainwire._supervisor.detached_record import detached_names

    path = arguments.storage_path or arguments.name
    detached = [
        one for name in detached_names() if (one := record_of(argparse.Namespace(name=name, storage_path=path)))
    ]
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        states = pool.map(lambda record: record.status(), detached)
    runs = [
        (record.name, documents.listed_elsewhere(record.name, record.host, record.folder, state))
        for record, state in zip(detached, states, strict=True)
    ]
    logs = [log for log in recent_logs(storage) if all(log.parent != Path(record.copy_to) for record in detached)]
    shown = logs if arguments.all else logs[:_LISTED]
    runs += [(name_of(log, storage), documents.listed(log, glance(log))) for log in shown]
    if arguments.json:
        say(documents.to_json("runs", {"runs": [run for _, run in runs]}))
    else:
        say(render_list(runs) or f"No runs in {storage}. For runs stored elsewhere, give --storage-path.")
    if len(shown) < len(logs):
        notify(f"--all lists {len(logs) - len(shown)} more")
    return 0


def add_why(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, "print the verdict as JSON")
    parser.set_defaults(run=_why)


def _why(arguments: argparse.Namespace) -> int:
    """Says why a run is stuck, slow or wrong: the present verdict for a live run, and the last for one that has ended.
    Given a copy of a run's `stuck.json`, it works the verdict out again from the records in it."""
    from trainwire._run.view import documents, words
    from trainwire._run.view.history import History

    if record := record_of(arguments):
        return forward(record, "why", arguments)
    given = Path(arguments.name).expanduser()
    if given.is_file() and given.suffix != ".jsonl":
        answer = _replayed(given)
    else:
        answer = _of_run(History(log_of(arguments)).catch_up().latest)
    say(documents.to_json("why", answer) if arguments.json else words.inert(answer["text"]))
    return 0


def _of_run(run: RunState) -> dict[str, Any]:
    """What has ended the run or stops it comes first, then what is wrong, and advice on speed last."""
    from trainwire._run.view.documents import steps_fields, stuck_fields, wrong_fields

    findings = [wrong_fields(finding) for finding in run.wrong]
    answer: dict[str, Any] = {"name": run.start.name, "state": run.state, "wrong": findings}
    failure = run.error.partition("\n")[0]
    if run.stuck:
        answer |= {"verdict": "stuck"} | stuck_fields(run.stuck)
    elif findings:
        answer |= {"verdict": "wrong"} | findings.pop(0)
        answer["wrong"] = [wrong_fields(finding) for finding in run.wrong]
    elif run.steps:
        answer |= {"verdict": "fine" if run.steps.cause == "fine" else "slow"} | steps_fields(run.steps)
    else:
        answer |= {"verdict": None, "text": "" if failure else _NOT_YET if run.may_be_live else _NEVER}
    opening = f"The run failed: {failure}" if failure and not (run.stuck or failure.startswith("Wrong")) else ""
    return answer | {"text": "\n\n".join(filter(None, [opening, answer["text"], *(one["text"] for one in findings)]))}


def _replayed(file: Path) -> dict[str, Any]:
    from trainwire._diagnosis import stuck

    try:
        verdict = stuck.analyse(stuck.load(file))
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    fields = {"cause": verdict.cause, "ranks": verdict.ranks, "place": verdict.place, "certain": verdict.is_certain}
    return {"verdict": "stuck", **fields, "text": stuck.render(verdict)}


def add_logs(parser: argparse.ArgumentParser) -> None:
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
    parser.set_defaults(run=_logs)


def _logs(arguments: argparse.Namespace) -> int:
    """Prints what a run's workers printed, and what trainwire said."""
    from trainwire._run.view import words
    from trainwire._run.view.history import History, transcript

    if record := record_of(arguments):
        return forward(record, "logs", arguments)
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


def add_show(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser, "print the summary as JSON")
    parser.add_argument("others", nargs="*", metavar="OTHER", help="runs to compare it with")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a web page with plots")
    parser.set_defaults(run=_show)


def _show(arguments: argparse.Namespace) -> int:
    """Sums up a run. With --html it also writes one self-contained page: metric plots, the timeline, failures, the
    placement and the network. Given several runs, it compares their commands, commits, curves and speed."""
    from trainwire._run.view import documents
    from trainwire._run.view.history import History
    from trainwire._run.view.screen import Palette
    from trainwire._run.view.text import render_comparison, render_summary

    if not arguments.others and (record := record_of(arguments)):
        return forward(record, "show", arguments)
    check_page_path(arguments.html)
    histories = []
    for name in (arguments.name, *arguments.others):
        if record := record_of(one := argparse.Namespace(name=name, storage_path=arguments.storage_path)):
            raise ValueError(f"{name} is on {record.host}. Once it has ended, `trainwire attach` brings it here.")
        histories.append(History(log_of(one)).catch_up())
    if arguments.html:
        from trainwire._run.view.page import comparison_page, run_page

        write_page(arguments.html, comparison_page(histories) if arguments.others else run_page(histories[0]))
    if arguments.json:
        runs = [documents.in_full(one) | {"metric_ranges": documents.metric_ranges(one.curves)} for one in histories]
        say(documents.to_json("comparison", {"runs": runs}) if arguments.others else documents.to_json("run", runs[0]))
    else:
        say(render_comparison(histories) if arguments.others else render_summary(histories[0], Palette.of(sys.stdout)))
    return 0
