"""Checkpoints that the user's code puts into the run directory itself."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from trainwire._storage import remote
from trainwire._storage.checkpoint import Checkpoint, own_checkpoint
from trainwire._storage.paths import Place
from trainwire._storage.run_directory import LOCK_FILE, check_checkpoint_name
from trainwire._worker.specs import WorkerSpec

UploadFunction = Callable[[Checkpoint, str], Any]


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
