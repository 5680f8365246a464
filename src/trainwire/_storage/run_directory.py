"""One run's folder, held by one driver at a time."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from trainwire._storage import remote
from trainwire._storage.checkpoints import Checkpoints, read_index
from trainwire._storage.event_log import EventLog, read_events
from trainwire._storage.index import INDEX_FILE
from trainwire._storage.lease import TAKEN, Lease
from trainwire._storage.paths import locate
from trainwire._storage.stores import CACHE_FOLDER, CheckpointStore, LocalStore, RemoteStore

DEFAULT_STORAGE = "~/trainwire_results"
LOG_FILE = "events.jsonl"
NETWORK_FILE = "network.json"
TRAINER_FILE = "trainer.json"
FUNCTION_FILE = "trainer.pickle"
OWN_FILES = (LOG_FILE, NETWORK_FILE, INDEX_FILE, TRAINER_FILE, FUNCTION_FILE)
LOCK_FILE = ".lock"
STACKS_REQUEST_FILE = ".want-stacks"
_LOCK_PATIENCE_S = 0.5  # `trainwire status` holds the lock for an instant
_ARGUMENT = "RunConfig(storage_path, name)"


class RunDirectory:
    """`path` is always local. For a run in remote storage it is a working copy, and `place` is the real one."""

    def __init__(
        self,
        storage_path: str | os.PathLike[str] | None,
        name: str | None,
        filesystem: Any = None,
        notify: Callable[[str], None] = print,
    ) -> None:
        """Raises ValueError, naming the argument, where the run cannot be stored."""
        self.name = name or f"run-{time.strftime('%Y-%m-%d_%H-%M-%S')}-{secrets.token_hex(2)}"
        self.storage = locate(storage_path or DEFAULT_STORAGE, filesystem, "RunConfig(storage_path)")
        self.place = self.storage / self.name
        self.path = Path(self.place.path)
        if self.place.filesystem:
            self.path = Path(DEFAULT_STORAGE).expanduser() / f"{self.path.name}-{_digest(str(self.place))}"
        # The name is unguessable, so a host that sees this folder shares the storage.
        self.staging = self.path / f".staging-{secrets.token_hex(8)}"
        self._held = contextlib.ExitStack()
        self._lease: Lease | None = None
        self._log_sent = 0
        try:
            self._open(notify)
        except (OSError, ValueError) as error:
            self._held.close()
            cause = getattr(error, "strerror", None) or error
            raise ValueError(f"{_ARGUMENT}: cannot write the run to {self.place}: {cause}.") from None

    def publish(self, is_last: bool = False) -> None:
        """Copies the log to remote storage: at the end, or when it has grown by a quarter, to bound the traffic."""
        size = (self.path / LOG_FILE).stat().st_size
        if self._lease and (is_last or size > 1.25 * self._log_sent) and self._lease.is_held():
            self._log_sent = size
            for name in (LOG_FILE, NETWORK_FILE):
                if (self.path / name).exists():
                    remote.upload_file(self.path / name, self.place / name)

    def close(self) -> None:
        if self.checkpoints.committing.acquire(blocking=False):  # a second Ctrl-C leaves a commit running
            self._remove_unfinished()
        with contextlib.suppress(OSError):  # storage that fails has been reported already
            self.log.flush()
            self.publish(is_last=True)
        with contextlib.suppress(OSError):
            self._held.close()

    def _open(self, notify: Callable[[str], None]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        is_locked = self._lock()
        store: CheckpointStore = self._open_remote(notify) if self.place.filesystem else LocalStore(self.path)
        next(iter(self._events()), None)  # refuses a newer format before anything is written
        self.checkpoints = Checkpoints(store, read_index(store, self._events, notify), self._check_held)
        self.log = self._held.enter_context(contextlib.closing(EventLog(self.path / LOG_FILE)))
        self._remove_unfinished(is_locked)
        self.staging.mkdir()

    def _open_remote(self, notify: Callable[[str], None]) -> CheckpointStore:
        self.place.filesystem.create_dir(self.place.path)
        holder = _digest(f"{socket.gethostname()} {self.path} {(self.path / LOCK_FILE).stat().st_ctime_ns}")
        self._lease = self._held.enter_context(contextlib.closing(Lease(self.place / LOCK_FILE, holder, notify)))
        log, size = self.path / LOG_FILE, remote.size_of(self.place / LOG_FILE)
        if not size and not remote.exists(self.place / INDEX_FILE):
            log.unlink(missing_ok=True)  # the working copy of a run that has since been deleted
        elif size > (log.stat().st_size if log.exists() else 0):
            remote.download_file(self.place / LOG_FILE, log)
        return RemoteStore(self.place, self.path)

    def _events(self) -> Iterable[dict[str, Any]]:
        log = self.path / LOG_FILE
        return read_events(log) if log.exists() and log.stat().st_size else ()

    def _check_held(self) -> None:
        if self._lease and not remote.with_retries(self._lease.is_held):
            raise OSError("another run has taken the directory")

    def _remove_unfinished(self, others_too: bool = False) -> None:
        """Removes unfinished checkpoints. Without a lock, another's staging folder may be in use."""
        store = self.checkpoints.store
        with contextlib.suppress(OSError):  # a listed checkpoint that cannot move must stay where it is
            if isinstance(store, LocalStore):
                for entry in self.checkpoints.entries:
                    store.move_in(entry)
            for folder in (*(self.path.glob(".staging-*") if others_too else [self.staging]), self.path / CACHE_FOLDER):
                shutil.rmtree(folder, ignore_errors=True)

    def _lock(self) -> bool:
        file = self._held.enter_context((self.path / LOCK_FILE).open("a"))
        deadline = time.monotonic() + _LOCK_PATIENCE_S
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    return False  # some network file systems have no locks, and training matters more
                if time.monotonic() >= deadline:
                    raise ValueError(TAKEN) from None
                time.sleep(0.02)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
