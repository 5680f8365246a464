"""The public handle on a checkpoint."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainwire._storage.paths import local_path

_METADATA_FILE = ".metadata.json"  # Ray's name, so that checkpoints move between the two


class Checkpoint:
    """A folder of files that a training function saved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = str(local_path(path, "Checkpoint(path)"))

    def __repr__(self) -> str:
        return f"Checkpoint(path={self.path!r})"

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Checkpoint:
        return cls(path)

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copies the files into `path`, or into a new temporary folder, and returns where they are."""
        with self.as_directory() as source:
            target = tempfile.mkdtemp(prefix="checkpoint_") if path is None else str(local_path(path, "path"))
            if os.path.realpath(target) != os.path.realpath(source):
                shutil.copytree(source, target, dirs_exist_ok=True)
        return target

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """The files in place, to be read and not changed."""
        if not os.path.isdir(self.path):
            raise FileNotFoundError(f"The checkpoint {self.path} is not a folder on this host.")
        yield self.path

    def get_metadata(self) -> dict[str, Any]:
        with self.as_directory() as folder:
            file = Path(folder, _METADATA_FILE)
            return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        text = json.dumps(metadata)
        with self.as_directory() as folder:
            draft = Path(folder, f"{_METADATA_FILE}.{os.getpid()}")
            draft.write_text(text)
            draft.replace(Path(folder, _METADATA_FILE))

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        self.set_metadata({**self.get_metadata(), **metadata})
