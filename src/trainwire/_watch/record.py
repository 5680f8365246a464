"""The run directory of a job that is only watched."""

from __future__ import annotations

import contextlib
import os
import socket
from typing import Any

from trainwire._hosts.launchers.job import Notify
from trainwire._net.explain.verdict import NetworkVerdict
from trainwire._net.explain.words import printable
from trainwire._net.saved import to_json
from trainwire._run.config import RunConfig
from trainwire._run.storage.event_log import UNPRINTED
from trainwire._run.storage.paths import write_atomically
from trainwire._run.storage.run_directory import NETWORK_FILE, STACKS_REQUEST_FILE, RunDirectory


class RunRecord:
    """Where the directory cannot be written, the verdicts still reach the terminal."""

    def __init__(self, config: RunConfig, network: NetworkVerdict, notify: Notify) -> None:
        self.status = ""  # as last logged
        self._config = config
        self._network = network
        self._notify = notify
        self._run: RunDirectory | None = None

    def start(self, workers: int) -> None:
        """A command that starts no worker leaves no directory."""
        if not self.status:
            self._open()
        self.status = "running"
        who = {"pid": os.getpid(), "host": socket.gethostname()}
        self.note("run_started", name=self._run and self._run.name, engine="exec", workers=workers, **who)

    def end(self, status: str, error: str) -> None:
        if self.status not in ("", status):
            self.status = status
            self.note("run_ended", status=status, error=error or None)

    def note(self, event: str, /, **fields: Any) -> None:
        if self._run:
            self._run.log.append(event, None, **fields)
            with contextlib.suppress(OSError):
                self._run.log.flush()
        if "text" in fields and event not in UNPRINTED:
            self.say(fields["text"])

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone
            self._notify(printable(text))

    def save(self, name: str, data: bytes) -> None:
        if self._run:
            with contextlib.suppress(OSError):
                write_atomically(self._run.path / name, data)

    def take_stacks_request(self) -> bool:
        if not (self._run and os.path.exists(request := self._run.path / STACKS_REQUEST_FILE)):
            return False
        request.unlink(missing_ok=True)
        return True

    def close(self) -> None:
        if self._run:
            self._run.close()

    def _open(self) -> None:
        try:
            self._run = RunDirectory(self._config.storage_path, self._config.name, notify=self.say)
        except ValueError as error:
            self.say(f"the job goes on without a run directory. {error}")
            return
        self.save(NETWORK_FILE, to_json(self._network).encode())
        self.say(f"watching the job, run directory {self._run.place}")
