"""Stores a worker's share of each checkpoint, in the order of its reports."""

from __future__ import annotations

import os
import queue
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from trainwire._protocol.events import Share
from trainwire._storage.checkpoint import Checkpoint, is_local
from trainwire._storage.checkpoints import share_folder
from trainwire._storage.files import FolderWriter, folder_totals, read_pieces
from trainwire._worker.link import Link
from trainwire._worker.own_uploads import name_in_run
from trainwire._worker.specs import WorkerSpec
from trainwire._worker.threads import Latch, start_thread


@dataclass(eq=False)
class Upload:
    checkpoint: Checkpoint
    delete: bool
    name: str | None = None
    validation: str = ""
    store_in_place: Callable[[], Checkpoint] | None = None  # the user's own way
    automatic_index: int | None = None  # for one of `Progress`: which report it is on every rank
    is_abandoned: bool = False  # an exception ended the call, so the user's code may be deleting the files
    error: Exception | None = None
    done: Latch = field(default_factory=Latch)

    def wait(self) -> None:
        self.done.wait()
        if self.error:
            raise self.error


class Uploader:
    """It has a thread of its own, so that an upload goes on while a signal handler waits for a later one."""

    def __init__(self, spec: WorkerSpec, link: Link) -> None:
        self.bytes_stored = 0
        self._spec = spec
        self._link = link
        self._queue: queue.SimpleQueue[tuple[Upload, int]] = queue.SimpleQueue()
        start_thread(self._serve)

    def submit(self, upload: Upload, index: int) -> None:
        """It may be called again for the same upload."""
        self._queue.put((upload, index))

    def _serve(self) -> None:
        while True:
            upload, index = self._queue.get()
            if not upload.done.is_set:
                try:
                    self._store(upload, index)
                except Exception as error:
                    self._link.ask(Share(index))  # with no files, so that the checkpoint is dropped
                    upload.error = self._explained(error, upload.checkpoint)
                upload.done.set()

    def _store(self, upload: Upload, index: int) -> None:
        if upload.store_in_place:
            stored = upload.store_in_place()
            self._link.ask(Share(index, {}, in_place=name_in_run(stored, self._spec)))
            source, target = (Path(one.path).resolve() for one in (upload.checkpoint, stored))
            if source.is_relative_to(target) or target.is_relative_to(source):  # there is no other copy
                return
        else:
            self._send_files(upload, index)
        if upload.delete and is_local(upload.checkpoint):
            shutil.rmtree(upload.checkpoint.path, ignore_errors=True)

    def _send_files(self, upload: Upload, index: int) -> None:
        with upload.checkpoint.as_directory() as folder:
            if self._spec.staging:
                share = self._copy(Path(folder), index)
            else:
                share = Share(index, None, os.fsencode(folder), folder_totals(Path(folder)))
            if upload.is_abandoned:
                raise InterruptedError("report() was interrupted")
            self._link.ask(share)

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

    def _explained(self, error: Exception, checkpoint: Checkpoint) -> Exception:
        if not isinstance(error, OSError):
            return error
        cause = f"Cannot store {checkpoint.path} in {self._spec.run_path}: {error}. Earlier checkpoints are intact."
        return OSError(error.errno, cause) if error.errno else OSError(cause)
