"""Sends a worker's metrics and checkpoints on their way."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainwire._config import check_folder_name, check_type
from trainwire._storage.checkpoint import Checkpoint
from trainwire._storage.files import read_pieces, write_piece
from trainwire._storage.metrics import to_plain
from trainwire._storage.run_directory import LOG_FILE, NETWORK_FILE, share_folder
from trainwire._worker.events import CheckpointPiece, Reported, Sender
from trainwire._worker.specs import WorkerSpec


class Reporter:
    def __init__(self, spec: WorkerSpec, sender: Sender) -> None:
        self._spec = spec
        self._sender = sender
        self._indices = itertools.count()

    def report(self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None, name: str | None) -> None:
        if not isinstance(metrics, Mapping):
            raise TypeError(f"report(metrics) must be a dict, not {type(metrics).__name__}.")
        plain = to_plain(metrics)
        folder = None if checkpoint is None else _checked_folder(checkpoint, name)
        index = next(self._indices)
        if folder:
            self._store(folder, index)
        self._sender.send(Reported(index, time.time(), plain, folder is not None, name))

    def _store(self, folder: Path, index: int) -> None:
        staging = Path(self._spec.staging) if self._spec.staging else None
        if staging and staging.resolve().is_relative_to(folder.resolve()):
            raise ValueError(
                f"report(checkpoint): {folder} holds the run directory, so it would be copied into itself."
            )
        for piece in read_pieces(folder):
            if staging:
                write_piece(share_folder(staging, index, self._spec.rank), piece)
            else:
                self._sender.send(CheckpointPiece(index, piece))


def _checked_folder(checkpoint: Checkpoint, name: str | None) -> Path:
    check_type("report(checkpoint)", checkpoint, Checkpoint)
    check_type("report(checkpoint_dir_name)", name, str)
    if name is not None:
        check_folder_name("report(checkpoint_dir_name={!r})", name)
        if name.split("/")[0] in (LOG_FILE, NETWORK_FILE):
            raise ValueError(f"report(checkpoint_dir_name={name!r}): the run keeps a file of its own under that name.")
    with checkpoint.as_directory() as folder:
        return Path(folder)
