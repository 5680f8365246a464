"""Follows a run that is going on elsewhere, such as one started with --detach, and exits as it ends. Ctrl-C leaves it
running. A run that has ended on another host is then copied to this one."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from trainwire._cli.detach import record_of
from trainwire._cli.options import notify
from trainwire._cli.runs import add_run_options, log_of, say

if TYPE_CHECKING:
    from trainwire._supervisor.detached_record import DetachedRecord

NAME = "attach"
HELP = "follow a detached run until it ends"
_HAS_FAILED = 3
_LAST_LINES = 20
_PROGRESS_EVERY_S = 30.0
_MARK = b"trainwire-archive\n"


def add_to(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    parser.add_argument("--failure-code", type=int, default=1, help=argparse.SUPPRESS)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        if not (record := record_of(arguments)):
            return 0 if _follow(log_of(arguments)) else int(arguments.failure_code)
        # A traceback there exits with 1 too, so the end of a run that has failed is told by a code of its own.
        if (code := record.run_trainwire(NAME, [f"--failure-code={_HAS_FAILED}"])) in (0, _HAS_FAILED):
            _bring_here(record)
        return 1 if code == _HAS_FAILED else code
    except KeyboardInterrupt:
        notify("detached; the run goes on")
        raise


def _follow(log: Path) -> bool:
    """Returns whether the run has finished."""
    from trainwire._run.view import console, words
    from trainwire._run.view.history import History, transcript

    history, due = History(log), 0.0
    for line in transcript(history, (), follow=True, tail=_LAST_LINES):
        if line is not None:
            say(line)
        elif history.latest.is_live and time.monotonic() >= due:
            due = time.monotonic() + _PROGRESS_EVERY_S
            notify(console.progress_line(history.latest))
    if history.latest.state == "dead":
        notify(words.inert(f"the driver: {words.driver(history.latest)}"))
    elif history.latest.error:
        print(words.inert(history.latest.error), file=sys.stderr)
    return history.latest.state == "finished"


def _bring_here(record: DetachedRecord) -> None:
    from trainwire._supervisor.detached_record import COPY_MARK, file_of

    target, there = Path(record.copy_to), f"{record.host}:{record.folder}"
    if not record.copy_to:
        return
    if target.exists() and not _is_untouched_copy(target, COPY_MARK):
        notify(f"the run directory is {there}. {target} is left as it is, and is another unless the two share a disk.")
        return
    notify(f"copying {there} to {target}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".copy-", dir=target.parent) as draft:
        archive, folder = Path(draft, "archive"), Path(draft, "run")
        folder.mkdir()
        with archive.open("wb") as output:
            script = 'printf "%s" "$0"; exec tar -C "$1" -cf - .'
            code = record.run(["sh", "-c", script, _MARK.decode(), record.folder], output)
        with archive.open("rb", buffering=0) as data:
            data.seek(data.read(1 << 20).find(_MARK) + len(_MARK))  # past what the login's start-up files print
            code = code or subprocess.run(["tar", "-C", folder, "-xf", "-"], stdin=data).returncode
        if code:
            notify(f"warning: the copy failed, and the run stays at {there}")
            return
        (folder / COPY_MARK).touch()
        if target.exists():
            os.rename(target, Path(draft, "earlier"))
        os.rename(folder, target)
    file_of(record.name).unlink()


def _is_untouched_copy(folder: Path, mark: str) -> bool:
    """Whether an earlier `attach` made it, and nothing in it has changed since."""
    from trainwire._run.storage.run_directory import SUMMARY_FILE  # which reading the run may write

    if not (folder / mark).exists():
        return False
    copied_at = (folder / mark).stat().st_mtime
    return all(
        path.lstat().st_ctime <= copied_at for path in folder.rglob("*") if path.name not in (mark, SUMMARY_FILE)
    )
