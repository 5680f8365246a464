"""One run's folder, held by one driver at a time."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainwire._storage.event_log import EventLog, read_events
from trainwire._storage.files import merge_into
from trainwire._storage.paths import local_path

DEFAULT_STORAGE = "~/trainwire_results"
LOG_FILE = "events.jsonl"
NETWORK_FILE = "network.json"


def share_folder(staging: Path, report: int, rank: int) -> Path:
    """Where a rank's files wait until the checkpoint is whole."""
    return staging / f"report{report}" / f"rank{rank}"


class RunDirectory:
    def __init__(self, storage_path: str | os.PathLike[str] | None, name: str | None) -> None:
        """Raises ValueError, naming the argument, where the run cannot be stored."""
        self.name = name or f"run-{time.strftime('%Y-%m-%d_%H-%M-%S')}-{secrets.token_hex(2)}"
        self.path = local_path(storage_path or DEFAULT_STORAGE, "RunConfig(storage_path)") / self.name
        # The name is unguessable, so a host that sees this folder shares the storage.
        self.staging = self.path / f".staging-{secrets.token_hex(8)}"
        self._held = contextlib.ExitStack()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock()
            self._checkpoints = self._read_checkpoints()
            self._numbered = len(self._checkpoints)
            self.log = self._held.enter_context(contextlib.closing(EventLog(self.path / LOG_FILE)))
            self.staging.mkdir()
        except (OSError, ValueError) as error:
            self._held.close()
            cause = error.strerror if isinstance(error, OSError) else error
            raise ValueError(f"RunConfig(storage_path, name): cannot write the run to {self.path}: {cause}.") from None

    @property
    def checkpoints(self) -> list[tuple[Path, dict[str, Any]]]:
        """Oldest first, each with its metrics. Those of earlier runs under this name count."""
        return [(self.path / name, metrics) for name, metrics in self._checkpoints.items()]

    def commit(self, report: int, ranks: Iterable[int], name: str | None, metrics: dict[str, Any]) -> Path:
        """Joins the ranks' files, and only then gives the checkpoint its name."""
        shares = [share_folder(self.staging, report, rank) for rank in sorted(ranks, reverse=True)]
        whole = shares[0].with_name("whole")
        for share in shares:
            merge_into(whole, share)
        name = name or self._next_name()
        target = self.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            target.rename(whole.with_name("replaced"))
        whole.rename(target)
        self.log.append("checkpoint", name=name, report=report, metrics=metrics)
        self.log.flush(durably=True)
        shutil.rmtree(whole.parent, ignore_errors=True)
        self._checkpoints.pop(name, None)
        self._checkpoints[name] = metrics
        return target

    def close(self) -> None:
        with contextlib.suppress(OSError):  # the files of an unfinished checkpoint are kept
            self.staging.rmdir()
        with contextlib.suppress(OSError):  # a full disk has been reported already
            self._held.close()

    def _next_name(self) -> str:
        while (self.path / (name := f"checkpoint_{self._numbered:06d}")).exists():
            self._numbered += 1
        return name

    def _lock(self) -> None:
        file = self._held.enter_context((self.path / ".lock").open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise ValueError("another live run is using it") from None
            # Some network file systems have no locks, and training matters more.

    def _read_checkpoints(self) -> dict[str, dict[str, Any]]:
        checkpoints: dict[str, dict[str, Any]] = {}
        for event in read_events(self.path / LOG_FILE) if (self.path / LOG_FILE).exists() else ():
            if event["event"] == "checkpoint" and (self.path / event["name"]).is_dir():
                checkpoints.pop(event["name"], None)
                checkpoints[event["name"]] = event["metrics"]
        return checkpoints
