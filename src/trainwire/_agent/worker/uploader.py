"""Stores a worker's share of each checkpoint, in the order of its reports, or checks where the user has stored it."""

from __future__ import annotations

import os
import pickle
import queue
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from trainwire._agent.protocol.events import Share
from trainwire._agent.worker.link import AgentPipe
from trainwire._agent.worker.specs import WorkerSpec
from trainwire._agent.worker.threads import Latch, start_thread
from trainwire._run.storage import remote
from trainwire._run.storage.checkpoint import Checkpoint, is_local, own_checkpoint
from trainwire._run.storage.checkpoints import share_folder
from trainwire._run.storage.files import FolderWriter, folder_totals, read_pieces
from trainwire._run.storage.paths import Place
from trainwire._run.storage.run_directory import LOCK_FILE, check_checkpoint_name

UploadFunction = Callable[[Checkpoint, str], Any]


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

    def __init__(self, spec: WorkerSpec, link: AgentPipe) -> None:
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


def default_name(spec: WorkerSpec, report: int) -> str:
    """The same on every rank, and in no other attempt."""
    return f"checkpoint_{spec.run_id[:8]}_{spec.attempt}_{report:06d}"


def upload_with(function: UploadFunction, checkpoint: Checkpoint, name: str) -> Checkpoint:
    if (uploaded := function(checkpoint, name)) is None:
        raise TypeError("report(checkpoint_upload_fn) must return the Checkpoint that it has stored.")
    return own_checkpoint("What checkpoint_upload_fn returns", uploaded)


def name_in_run(checkpoint: Checkpoint, spec: WorkerSpec) -> str:
    """Raises unless it lies where the driver will find it."""
    if not spec.run_id:
        raise ValueError("report(): NO_UPLOAD and checkpoint_upload_fn need TRAINWIRE_SECRET on every host.")
    if not spec.storage:
        raise ValueError("report(): NO_UPLOAD and checkpoint_upload_fn need a storage_filesystem that can be pickled.")
    run: Place = pickle.loads(spec.storage) / spec.run_name
    if not (spec.staging if run.path == spec.run_path else remote.exists(run / LOCK_FILE)):
        raise ValueError(
            f"report(): this host does not share the run directory {run}, so the driver cannot see what is written "
            "there. Use shared storage, or leave out NO_UPLOAD and checkpoint_upload_fn, and the files are sent."
        )
    tidy = os.path.normpath if run.filesystem else os.path.realpath
    folder, root = PurePosixPath(tidy(checkpoint.path)), PurePosixPath(tidy(run.path))
    if root not in folder.parents:
        raise ValueError(
            f"report(): with NO_UPLOAD or checkpoint_upload_fn, {checkpoint} must be a folder in the run directory "
            f"{run}, which is get_context().get_storage().experiment_fs_path."
        )
    name = str(folder.relative_to(root))
    check_checkpoint_name("report(): the checkpoint's folder {!r}", name)
    return name
