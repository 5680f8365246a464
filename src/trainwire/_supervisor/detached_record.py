"""What a client remembers of a run whose supervisor it has left on another host. docs/formats.md describes it."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote

import msgspec

from trainwire._run.config.hosts import parse_hosts
from trainwire._run.storage.paths import write_atomically
from trainwire._run.storage.run_directory import DEFAULT_STORAGE

FORMAT = 1
COPY_MARK = ".copied-by-attach"  # in a run directory


class DetachedRecord(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str
    host: str  # as ssh takes it
    python: str
    search_path: list[str]  # the folders there that hold trainwire and its libraries
    folder: str  # the run directory there
    copy_to: str  # where it belongs here once the run has ended; empty for a run in remote storage

    def save(self) -> None:
        file_of(self.name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file_of(self.name), msgspec.json.encode(self) + b"\n")

    def run_trainwire(self, command: str, options: Sequence[str] = ()) -> int:
        """On that host and that run, with its output on ours."""
        path = "PYTHONPATH=" + ":".join(self.search_path)
        return self.run(["env", path, self.python, "-m", "trainwire", command, *options, "--", self.folder])

    def run(self, words: Sequence[str], output: IO[bytes] | None = None) -> int:
        """The login's own shell may be any, so the words go to `sh`."""
        from trainwire._hosts.ssh import ssh_command, ssh_environment  # `status` must start quickly

        (host,) = parse_hosts(self.host, str(file_of(self.name)))
        script = f"exec {shlex.join(words)}\n".encode()
        return subprocess.run(
            [*ssh_command(host, "-oServerAliveInterval=15"), "sh"], input=script, stdout=output, env=ssh_environment()
        ).returncode


def file_of(name: str) -> Path:
    return Path(DEFAULT_STORAGE).expanduser() / ".detached" / f"{quote(os.fsencode(name), safe='')}.json"


def detached_names() -> list[str]:
    return sorted(unquote(file.stem, errors="surrogateescape") for file in file_of("").parent.glob("*.json"))


def load_record(name: str) -> DetachedRecord | None:
    try:
        record = msgspec.json.decode(file_of(name).read_text(encoding="utf-8-sig"), type=DetachedRecord)
    except OSError:
        return None
    except ValueError as error:
        raise ValueError(f"cannot read {file_of(name)}: {error}") from None
    if record.format != FORMAT:
        raise ValueError(f"{file_of(name)} has format {record.format}, and this trainwire reads {FORMAT}")
    return record
