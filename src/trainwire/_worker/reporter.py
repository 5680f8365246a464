"""Sends a worker's metrics and checkpoints on their way."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trainwire._config import check_folder_name, check_type
from trainwire._storage.checkpoint import Checkpoint, local_folder
from trainwire._storage.checkpoints import share_folder
from trainwire._storage.files import FolderWriter, folder_totals, read_pieces
from trainwire._storage.metrics import to_plain
from trainwire._storage.run_directory import OWN_FILES
from trainwire._worker.events import Reported, Share
from trainwire._worker.link import Link
from trainwire._worker.preemption import PreemptionNotice
from trainwire._worker.specs import Framework, WorkerSpec

MAX_UPLOADS = 2


class Reporter:
    def __init__(self, spec: WorkerSpec, framework: Framework, link: Link, preemption: PreemptionNotice) -> None:
        self.made = 0
        self.bytes_stored = 0
        self.gave_checkpoint = False
        self._spec = spec
        self._framework = framework
        self._link = link
        self._preemption = preemption
        self._numbering = threading.Lock()
        self._uploader: ThreadPoolExecutor | None = None
        self._uploads: deque[Future[None]] = deque()

    def report(
        self, metrics: Mapping[str, Any], site: tuple[str, int], name: str | None = None, files: bool = False
    ) -> int:
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            raise TypeError(f"report(metrics) must be a dict, not {type(metrics).__name__}.")
        while self._uploads and self._uploads[0].done():
            self._uploads.popleft().result()
        plain, collectives = to_plain(metrics), self._framework.count_collectives()
        with self._numbering:
            self._link.send(
                Reported(self.made, time.time(), plain, files, name, collectives, site, self._preemption.was_seen)
            )
            self.made += 1
            return self.made - 1

    def report_checkpoint(
        self,
        metrics: Mapping[str, Any],
        site: tuple[str, int],
        checkpoint: Checkpoint,
        name: str | None,
        in_background: bool,
        delete: bool,
    ) -> None:
        _check_name(name)
        self._preemption.put_off_sigterm()
        if folder := local_folder(checkpoint):
            self._check_folder(folder.resolve(), delete)
        self.await_uploads(leave=MAX_UPLOADS - 1 if in_background else 0)
        index = self.report(metrics, site, name, files=True)
        self.gave_checkpoint = True
        if in_background:
            self._uploader = self._uploader or ThreadPoolExecutor(1, "trainwire-upload")
            self._uploads.append(self._uploader.submit(self._upload, checkpoint, index, delete))
        else:
            self._upload(checkpoint, index, delete)

    def await_uploads(self, leave: int = 0) -> None:
        """Raises what an upload raised."""
        while len(self._uploads) > leave:
            self._uploads.popleft().result()

    def _check_folder(self, folder: Path, delete: bool) -> None:
        staging = Path(self._spec.staging).resolve()
        if self._spec.staging and staging.is_relative_to(folder):
            raise ValueError(
                f"report(checkpoint): {folder} holds the run directory, so it would be copied into itself."
            )
        if delete and self._spec.staging and folder.is_relative_to(Path(self._spec.run_path).resolve()):
            raise ValueError(f"report(checkpoint): {folder} lies in the run directory, so it must not be deleted.")

    def _upload(self, checkpoint: Checkpoint, index: int, delete: bool) -> None:
        with self._giving_up_on_error(checkpoint, index), checkpoint.as_directory() as folder:
            if self._spec.staging:
                share = self._copy(Path(folder), index)
            else:
                share = Share(index, None, os.fsencode(folder), folder_totals(Path(folder)))
            self._link.ask(share)
        if delete and local_folder(checkpoint):
            shutil.rmtree(checkpoint.path, ignore_errors=True)

    def _copy(self, folder: Path, index: int) -> Share:
        writer = FolderWriter(share_folder(Path(self._spec.staging), index, self._spec.rank), durable=True)
        for piece in read_pieces(folder):
            try:
                writer.write(piece)
            except OSError as error:
                shutil.rmtree(writer.folder, ignore_errors=True)  # so that the log has room to say so
                return Share(index, storage_error=str(error.strerror or error))
            self.bytes_stored += len(piece.data or b"")
        return Share(index, writer.manifest)

    @contextlib.contextmanager
    def _giving_up_on_error(self, checkpoint: Checkpoint, index: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._link.ask(Share(index))  # with no files, so that the checkpoint is dropped
            cause = f"Cannot store {checkpoint.path} in {self._spec.run_path}: {error}. Earlier checkpoints are intact."
            raise (OSError(error.errno, cause) if error.errno else OSError(cause)) from None


def _check_name(name: str | None) -> None:
    check_type("report(checkpoint_dir_name)", name, str)
    if name is not None:
        check_folder_name("report(checkpoint_dir_name={!r})", name)
        if name.split("/")[0] in OWN_FILES:
            raise ValueError(f"report(checkpoint_dir_name={name!r}): the run keeps a file of its own under that name.")
        if name != os.path.normpath(name):
            raise ValueError(f"report(checkpoint_dir_name={name!r}): write it as {os.path.normpath(name)!r}.")
