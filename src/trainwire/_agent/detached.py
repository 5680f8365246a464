"""Starts a `trainwire run` that outlives whoever started it, in the run directory that it is to resume."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainwire._agent.protocol.requests import DetachedNews
from trainwire._run.storage.event_log import LogReader
from trainwire._run.storage.metrics import valid_text
from trainwire._run.storage.run_directory import DEFAULT_STORAGE, LOG_FILE
from trainwire._run.view.history import holds_lock

_NEWS_BYTES = 1 << 16


class DetachedRun:
    """All that it prints is in its event log too, so its own output is kept only for as long as it runs."""

    def __init__(
        self,
        words: Sequence[str],
        name: str,
        storage: str,
        cwd: str,
        environ: Mapping[str, str],
        held: Sequence[int] = (),
    ) -> None:
        """`held`: descriptors that stay open for as long as it runs."""
        self._output = tempfile.TemporaryFile(prefix="trainwire-")  # noqa: SIM115
        self._read_bytes = 0
        self._process = subprocess.Popen(
            [sys.executable, "-m", "trainwire", "run", *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._output,
            cwd=cwd,
            env=environ,
            pass_fds=held,
            start_new_session=True,
        )
        self._name = name
        self._is_remote = "://" in storage.removeprefix("file://")
        folder = DEFAULT_STORAGE if self._is_remote or not storage else storage.removeprefix("file://")
        self._storage = Path(cwd, os.path.expanduser(folder))
        self._readers: dict[Path, LogReader] = {}
        self._folder: Path | None = None
        self._is_training = False

    def news(self) -> DetachedNews:
        code = self._process.poll()
        text = os.pread(self._output.fileno(), _NEWS_BYTES, self._read_bytes)
        self._read_bytes += len(text)
        # In remote storage, the log's working copy has a digest behind its name.
        for log in self._storage.glob(f"*/{LOG_FILE}") if self._is_remote else [self._storage / self._name / LOG_FILE]:
            if not self._is_remote or log.parent.name.startswith(Path(self._name).name):
                self._follow(log)
        folder = valid_text(str(self._folder or ""))
        return DetachedNews(text.decode(errors="replace"), code, folder, self._is_training, self._is_remote)

    def end(self) -> None:
        self._process.terminate()

    def _follow(self, log: Path) -> None:
        with contextlib.suppress(OSError, ValueError):
            for event in self._readers.setdefault(log, LogReader(log)).read(["run_started", "phase"]):
                if event["event"] == "run_started":
                    self._folder = log.parent if event.get("pid") == self._process.pid else None
                    self._is_training = False
                elif event["event"] == "phase" and event.get("name") == "train" and self._folder:
                    self._is_training = True


def find_run(name: str, storage: str) -> tuple[bytes, int]:
    folder = Path(storage.removeprefix("file://") or DEFAULT_STORAGE).expanduser() / name
    return os.fsencode(folder), (folder / LOG_FILE).stat().st_size if (folder / LOG_FILE).exists() else 0


def replace_run(sent: Path, place: Path) -> None:
    if holds_lock(place):
        shutil.rmtree(sent)
        raise OSError(f"a run is going on in {place}")
    sent.chmod(0o700)
    if place.exists():
        place.rename(place.with_name(f"{place.name}.earlier-{secrets.token_hex(2)}"))
    sent.rename(place)
