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
import tempfile
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from trainwire._run.config import check_folder_name
from trainwire._run.storage import remote
from trainwire._run.storage.checkpoints import Checkpoints, read_index
from trainwire._run.storage.event_log import EventLog, read_events
from trainwire._run.storage.index import INDEX_FILE
from trainwire._run.storage.paths import Place, locate
from trainwire._run.storage.remote import LOCK_FILE as LOCK_FILE
from trainwire._run.storage.remote import TAKEN, Lease, missing_operation
from trainwire._run.storage.stores import CACHE_FOLDER, CheckpointStore, LocalStore, RemoteStore

DEFAULT_STORAGE = "~/trainwire_results"
LOG_FILE = "events.jsonl"
NETWORK_FILE = "network.json"
STUCK_FILE = "stuck.json"
LAUNCH_FILE = "launch.json"
RESULTS_FILE = "results.json"
START_FILE = "start.json"
CODE_FILE = "code.zip"
TRAINER_FILE = "trainer.json"
FUNCTION_FILE = "trainer.pickle"
CLIENT_FILES = (RESULTS_FILE, START_FILE, CODE_FILE)  # they stay where the command was typed
OWN_FILES = (LOG_FILE, NETWORK_FILE, STUCK_FILE, INDEX_FILE, LAUNCH_FILE, TRAINER_FILE, FUNCTION_FILE, *CLIENT_FILES)
SUMMARY_FILE = ".summary"
STACKS_REQUEST_FILE = ".want-stacks"
PULL_LOCK_FILE = ".pulling"
STOP_REQUEST_FILE = ".want-stop"
_LOCK_PATIENCE_S = 0.5  # `trainwire status` holds the lock for an instant
_ARGUMENT = "RunConfig(storage_path, name)"


def new_run_name() -> str:
    return f"run-{time.strftime('%Y-%m-%d_%H-%M-%S')}-{secrets.token_hex(2)}"


def check_checkpoint_name(argument: str, name: str) -> None:
    check_folder_name(argument, name)
    if name.split("/")[0] in OWN_FILES:
        raise ValueError(f"{argument.format(name)}: the run keeps a file of its own under that name.")
    if name != os.path.normpath(name):
        raise ValueError(f"{argument.format(name)}: write it as {os.path.normpath(name)!r}.")


class RunDirectory:
    """`path` is always local. For a run in remote storage or a mounted bucket it is a working copy of `place`."""

    def __init__(
        self,
        storage_path: str | os.PathLike[str] | None,
        name: str | None,
        filesystem: Any = None,
        notify: Callable[[str], None] = print,
    ) -> None:
        """Raises ValueError, naming the argument, where the run cannot be stored."""
        self.name = name or new_run_name()
        self.storage = locate(storage_path or DEFAULT_STORAGE, filesystem, "RunConfig(storage_path)")
        self.place = self.storage / self.name
        self._held = contextlib.ExitStack()
        self._lease: Lease | None = None
        self._log_sent = 0
        try:
            self.path = self._choose_path(notify)
            self._is_local = self.place == Place(str(self.path))
            # The name is unguessable, so a host that sees this folder shares the storage.
            self.staging = self.path / f".staging-{secrets.token_hex(8)}"
            self._open(notify)
        except (OSError, ValueError) as error:
            self._held.close()
            cause = getattr(error, "strerror", None) or error
            raise ValueError(f"{_ARGUMENT}: cannot write the run to {self.place}: {cause}.") from None

    def publish(self, is_last: bool = False) -> None:
        """Copies the log to remote storage: at the end, or when it has grown by a quarter, to bound the traffic."""
        size = (self.path / LOG_FILE).stat().st_size
        if self._lease and not self._is_local and (is_last or size > 1.25 * self._log_sent):
            self._log_sent = size
            for name in (LOG_FILE, NETWORK_FILE, STUCK_FILE):
                if (self.path / name).exists():
                    self._lease.check()
                    remote.upload_file(self.path / name, self.place / name)

    def close(self) -> None:
        if is_idle := self.checkpoints.committing.acquire(blocking=False):  # a second Ctrl-C leaves a commit running
            self._remove_unfinished()
        with contextlib.suppress(OSError):  # storage that fails has been reported already
            self.log.flush(is_last=True)
            self.publish(is_last=True)
            if self._lease:
                self._lease.check()
            if is_idle:
                self.checkpoints.join_pages()
        with contextlib.suppress(OSError):
            self._held.close()

    def _choose_path(self, notify: Callable[[str], None]) -> Path:
        own, default = Path(self.place.path), Path(DEFAULT_STORAGE).expanduser()
        working_copy = f"{own.name}-{_digest(str(self.place))}"
        if self.place.filesystem:
            return default / working_copy
        if not (missing := missing_operation(own)):
            return own
        if own.is_relative_to(default):  # the home folder itself is on that mount
            default = Path(tempfile.mkdtemp(prefix="trainwire-"))
        notify(
            f"{own} cannot {missing}, like a mounted bucket, so files are copied there from {default / working_copy}"
        )
        return default / working_copy

    def _open(self, notify: Callable[[str], None]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self.path.is_relative_to(Path(DEFAULT_STORAGE).expanduser()) and not (self.path / LOG_FILE).exists():
            with contextlib.suppress(OSError):  # a log may hold secrets; elsewhere, the user's umask decides
                self.path.chmod(0o700)
        is_locked = self._lock()
        if self._is_local and not is_locked:
            self._lease = self._held.enter_context(contextlib.closing(Lease(self.place, secrets.token_hex(8), notify)))
        store: CheckpointStore = LocalStore(self.path) if self._is_local else self._open_remote(notify)
        next(iter(self._events()), None)  # refuses a newer format before anything is written
        self.checkpoints = Checkpoints(store, read_index(store, self._events, notify))
        self.log = self._held.enter_context(contextlib.closing(EventLog(self.path / LOG_FILE)))
        self._remove_unfinished(is_locked)
        self.staging.mkdir()

    def _open_remote(self, notify: Callable[[str], None]) -> CheckpointStore:
        remote.make_folder(self.place)
        holder = _digest(f"{socket.gethostname()} {self.path} {(self.path / LOCK_FILE).stat().st_ctime_ns}")
        self._lease = self._held.enter_context(contextlib.closing(Lease(self.place, holder, notify)))
        log, size = self.path / LOG_FILE, remote.size_of(self.place / LOG_FILE)
        if not size and not remote.exists(self.place / INDEX_FILE):
            log.unlink(missing_ok=True)  # the working copy of a run that has since been deleted
        elif size > (log.stat().st_size if log.exists() else 0):
            remote.download_file(self.place / LOG_FILE, log)
        return RemoteStore(self.place, self.path, self._lease)

    def _events(self, kinds: Collection[str] = ()) -> Iterable[dict[str, Any]]:
        log = self.path / LOG_FILE
        return read_events(log, kinds) if log.exists() and log.stat().st_size else ()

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
                    return False  # some network file systems have no locks
                if time.monotonic() >= deadline:
                    raise ValueError(TAKEN) from None
                time.sleep(0.02)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
