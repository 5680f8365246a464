"""Finds the event logs of stored runs."""

from __future__ import annotations

import contextlib
import difflib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trainwire._net.explain.words import listing
from trainwire._run.storage.run_directory import DEFAULT_STORAGE, LOG_FILE
from trainwire._run.view.words import one_line

_MAX_DEPTH = 5  # a run's name may hold slashes
_MAX_FOLDERS = 50_000


def storage_folder(given: str | None) -> Path:
    return _folder(given or DEFAULT_STORAGE)


def find_log(run: str, storage: Path) -> Path:
    """`run` is a run directory, its log, or a name. Raises ValueError, with the nearest names."""
    given = _folder(run)
    for path in (given / LOG_FILE, storage / run / LOG_FILE, given):
        if os.path.isfile(path):
            return path
    logs = recent_logs(storage)
    # The working copy of a remote run is named by the last part of its name, and a digest.
    ending = re.compile(rf"/({re.escape(run)}|{re.escape(Path(run).name)}-[0-9a-f]{{12}})$")
    same_name = [log for log in logs if ending.search(log.parent.as_posix())]
    if len(same_name) == 1:
        return same_name[0]
    if same_name:
        names = listing([name_of(log, storage) for log in same_name])
        raise ValueError(one_line(f"{run!r} may be any of {names}, in {storage}. Give one of those."))
    near = difflib.get_close_matches(run, [name_of(log, storage) for log in logs], 3)
    hint = one_line(f"Did you mean {' or '.join(near)}?") if near else "Give its directory, or --storage-path."
    raise ValueError(f"there is no run {run!r}, here or in {storage}. {hint}")


def name_of(log: Path, storage: Path) -> str:
    return str(log.parent.relative_to(storage))


def recent_logs(storage: Path, since: float = -math.inf) -> list[Path]:
    """The last written comes first."""
    return [log for written, log in sorted(_logs_under(storage), reverse=True) if written >= since]


def _logs_under(storage: Path) -> Iterator[tuple[float, Path]]:
    level, visited = [storage], 0
    for _ in range(_MAX_DEPTH):
        folders, level = [folder for parent in level for folder in _folders_in(parent)], []
        if (visited := visited + len(folders)) > _MAX_FOLDERS:
            raise ValueError(f"{storage} holds over {_MAX_FOLDERS:,} folders; give the run's own directory")
        for folder in folders:
            try:
                yield (folder / LOG_FILE).stat().st_mtime, folder / LOG_FILE
            except OSError:
                level.append(folder)


def _folders_in(parent: Path) -> list[Path]:
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        return [Path(entry) for entry in entries if entry.is_dir()]
    return []


def _folder(text: str) -> Path:
    text = text.removeprefix("file://")
    if "://" in text:
        raise ValueError(
            f"{text} is not a folder. A run in remote storage keeps a copy of its log in {DEFAULT_STORAGE} on the "
            "driver's host: run the command there, with the run's name."
        )
    return Path(os.path.abspath(os.path.expanduser(text)))
