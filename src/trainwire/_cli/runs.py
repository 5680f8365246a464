"""What the commands that read a run share: finding it, here or on another host, and writing out what it says."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainwire._cli.options import notify

if TYPE_CHECKING:
    from trainwire._supervisor.detached_record import DetachedRecord


def add_run_options(parser: argparse.ArgumentParser, json_help: str = "", optional: bool = False) -> None:
    run = parser.add_argument("name", nargs="?" if optional else None, metavar="RUN", help="a run's name or directory")
    run.completer = _complete_run  # type: ignore[attr-defined]
    parser.add_argument(
        "--storage-path", metavar="DIR", help="the folder in which runs are kept (default: ~/trainwire_results)"
    )
    if json_help:
        parser.add_argument("--json", action="store_true", help=json_help)


def log_of(arguments: argparse.Namespace) -> Path:
    from trainwire._run.view.find import find_log, storage_folder

    return find_log(arguments.name, storage_folder(arguments.storage_path))


def storage_of(arguments: argparse.Namespace) -> Path:
    """For a command that covers all the runs there."""
    from trainwire._run.view.find import storage_folder

    storage = storage_folder(arguments.storage_path)
    if arguments.storage_path and not os.path.isdir(storage):
        raise ValueError(f"--storage-path: there is no folder {storage}")
    return storage


def record_of(arguments: argparse.Namespace) -> DetachedRecord | None:
    """Unless a run of that name has since been started on this machine."""
    import socket

    from trainwire._run.view.find import storage_folder
    from trainwire._run.view.history import History
    from trainwire._supervisor.detached_record import file_of, load_record

    if not arguments.name or not (record := load_record(arguments.name)):
        return None
    if arguments.storage_path and Path(record.copy_to) != storage_folder(arguments.storage_path) / record.name:
        return None
    with contextlib.suppress(ValueError):
        start = History(log_of(arguments)).catch_up().latest.start
        if start.host == socket.gethostname() and start.time > file_of(record.name).stat().st_mtime:
            return None
    return record


def client_files_of(arguments: argparse.Namespace) -> Path:
    """The folder with what this machine knows of a run's start and of its results."""
    record = record_of(arguments)
    return record.client_folder if record else log_of(arguments).parent


def forward(record: DetachedRecord, command: str, arguments: argparse.Namespace) -> int:
    """Runs a command that reads a run where that run is."""
    if getattr(arguments, "html", None):
        raise ValueError(f"--html: the run is on {record.host}. Once it has ended, `trainwire attach` brings it here.")
    options = [f"--{name}" for name in ("json", "stacks", "follow") if getattr(arguments, name, False)]
    options += [f"--rank={rank}" for rank in getattr(arguments, "rank", ())]
    if (tail := getattr(arguments, "tail", None)) is not None:
        options.append(f"--tail={tail}")
    return record.run_trainwire(command, options)


def say(text: str, flush: bool = True) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), flush=flush)


def _complete_run(prefix: str, parsed_args: argparse.Namespace, **_: Any) -> list[str]:
    from argcomplete.completers import DirectoriesCompleter

    from trainwire._run.view.find import name_of, recent_logs, storage_folder

    storage = storage_folder(parsed_args.storage_path)
    # One name that cannot be encoded would cost all the others.
    names = filter(str.isprintable, (name_of(log, storage) for log in recent_logs(storage)))
    return [name for name in names if name.startswith(prefix)] or list(DirectoriesCompleter()(prefix))


def check_page_path(path: Path | None) -> None:
    """Before the work, so that a mistake costs nothing, and so that no log or report is overwritten."""
    if path is None:
        return
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise ValueError(f"--html: {path} is a folder, or lies in none that exists")
    if os.path.isfile(path) and path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--html: {path} exists and is not named .html, so it stays as it is")


def write_page(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise ValueError(f"--html: cannot write {path}: {error.strerror}") from None
    notify(f"wrote {path}")
