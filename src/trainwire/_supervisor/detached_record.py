"""What a client remembers of a run whose supervisor it has left on another host. docs/formats.md describes it."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, unquote

import msgspec

from trainwire._run.config.hosts import parse_hosts
from trainwire._run.storage.paths import write_atomically
from trainwire._run.storage.records import read_record
from trainwire._run.storage.run_directory import DEFAULT_STORAGE

FORMAT = 1
_STATUS_S = 15.0
COPY_MARK = ".copied-by-attach"  # in a run directory


class DetachedRecord(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str
    host: str  # as ssh takes it
    python: str
    search_path: list[str]  # the folders there that hold trainwire and its libraries
    folder: str  # the run directory there
    copy_to: str  # where it belongs here once the run has ended; empty for a run in remote storage

    @property
    def client_folder(self) -> Path:
        return client_folder(self.name)

    def status(self) -> dict[str, Any] | None:
        """As `status --json` gives it. None if the host does not answer soon."""
        with tempfile.TemporaryFile() as output, contextlib.suppress(subprocess.TimeoutExpired, ValueError):
            self.run(self._words("status", ["--json"]), output, _STATUS_S)
            output.seek(0)
            printed = output.read()
            return dict(json.loads(printed[printed.rindex(b'{\n "kind"') :]))  # past what the login prints
        return None

    def save(self) -> None:
        file_of(self.name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file_of(self.name), msgspec.json.encode(self) + b"\n")

    def run_trainwire(self, command: str, options: Sequence[str] = ()) -> int:
        """On that host and that run, with its output on ours."""
        return self.run(self._words(command, options))

    def _words(self, command: str, options: Sequence[str]) -> list[str]:
        path = "PYTHONPATH=" + ":".join(self.search_path)
        return ["env", path, self.python, "-m", "trainwire", command, *options, "--", self.folder]

    def run(self, words: Sequence[str], output: IO[bytes] | None = None, seconds: float | None = None) -> int:
        """The login's own shell may be any, so the words go to `sh`."""
        from trainwire._hosts.ssh import ssh_command, ssh_environment  # `status` must start quickly

        (host,) = parse_hosts(self.host, str(file_of(self.name)))
        script = f"exec {shlex.join(words)}\n".encode()
        command, errors = (
            [*ssh_command(host, "-oServerAliveInterval=15"), "sh"],
            subprocess.DEVNULL if seconds else None,
        )
        return subprocess.run(
            command, input=script, stdout=output, stderr=errors, env=ssh_environment(), timeout=seconds
        ).returncode


def client_folder(name: str) -> Path:
    """For the files that an attached run keeps in its directory, and that belong on this machine."""
    return file_of(name).with_suffix(".files")


def file_of(name: str) -> Path:
    return Path(DEFAULT_STORAGE).expanduser() / ".detached" / f"{quote(os.fsencode(name), safe='')}.json"


def detached_names() -> list[str]:
    return sorted(unquote(file.stem, errors="surrogateescape") for file in file_of("").parent.glob("*.json"))


def load_record(name: str) -> DetachedRecord | None:
    return read_record(file_of(name), DetachedRecord, FORMAT)
