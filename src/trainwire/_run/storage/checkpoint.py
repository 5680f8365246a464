"""The public handle on a checkpoint, and the base of the frameworks' own checkpoint classes."""

from __future__ import annotations

import contextlib
import enum
import json
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trainwire._run.config.checks import check_type, is_rays
from trainwire._run.storage import remote
from trainwire._run.storage.paths import Place, local_filesystem, locate, write_atomically

METADATA_FILE = ".metadata.json"  # Ray's name, so that checkpoints move between the two
RANKS_FOLDER = ".ranks"  # by rank: its files that differ from a lower rank's of the same name
_Self = TypeVar("_Self", bound="ModelCheckpoint")
_PREPROCESSOR_KEY = "preprocessor_pkl"  # Ray's, so that checkpoints move between the two


class Checkpoint:
    """A folder of files that a training function saved: local, or at a URI, or in a pyarrow file system."""

    def __init__(self, path: str | os.PathLike[str], filesystem: Any = None) -> None:
        self._place = locate(path, filesystem, "Checkpoint(path)")

    def __repr__(self) -> str:
        return f"Checkpoint(path={str(self._place)!r})"

    @property
    def path(self) -> str:
        """Where the folder is, within `filesystem`."""
        return self._place.path

    @property
    def filesystem(self) -> Any:
        """A pyarrow file system, so asking for it needs pyarrow."""
        return self._place.filesystem or local_filesystem()

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Checkpoint:
        """Names a local folder as a checkpoint, to pass to `report()`. Nothing is copied yet."""
        return cls(path)

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copies the files into `path`, or into a new temporary folder, and returns where they are."""
        target = tempfile.mkdtemp(prefix="checkpoint_") if path is None else os.path.abspath(os.path.expanduser(path))
        if self._place.filesystem:
            remote.download_folder(self._place, Path(target))
        elif os.path.realpath(source := self._files()) != os.path.realpath(target):
            shutil.copytree(source, target, copy_function=_copy_with_mode, dirs_exist_ok=True)
        return target

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """Gives a `with` block a local folder with the files, downloaded if need be. Do not change them."""
        if self._place.filesystem:
            with tempfile.TemporaryDirectory(prefix="checkpoint_") as folder:
                yield self.to_directory(folder)
        else:
            yield str(self._files())

    def get_metadata(self) -> dict[str, Any]:
        """Returns the dict that was stored with the checkpoint, or an empty one."""
        if self._place.filesystem:
            return dict(json.loads(remote.read_bytes(self._place / METADATA_FILE) or "{}"))
        file = self._folder() / METADATA_FILE
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        """Stores a dict of plain JSON with the checkpoint, in place of the earlier one."""
        data = json.dumps(metadata).encode()
        if self._place.filesystem:
            remote.write_bytes(self._place / METADATA_FILE, data)
        else:
            write_atomically(self._folder() / METADATA_FILE, data)

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        """Adds to the dict that is stored with the checkpoint."""
        self.set_metadata({**self.get_metadata(), **metadata})

    def _folder(self) -> Path:
        if not os.path.isdir(self._place.path):
            raise FileNotFoundError(f"The checkpoint {self._place.path} is not a folder on this host.")
        return Path(self._place.path)

    def _files(self) -> Path:
        """Where this process reads them. A worker may have files of its own in the folder."""
        return self._folder()


def _copy_with_mode(source: str, target: str) -> None:
    """`copy2` alone would leave a private file open to all until it is whole."""
    if not os.access(target, os.W_OK):  # as for an earlier copy of a read-only file
        Path(target).unlink(missing_ok=True)
    Path(target).touch(0o600)
    shutil.copy2(source, target)


def own_checkpoint(argument: str, value: Any) -> Checkpoint:
    """Takes Ray's class too."""
    if is_rays(value, "Checkpoint"):
        return Checkpoint(value.path, value.filesystem)
    check_type(argument, value, Checkpoint)
    checked: Checkpoint = value
    return checked


def checkpoint_at(place: Place) -> Checkpoint:
    return Checkpoint(place.path, place.filesystem)


def is_local(checkpoint: Checkpoint) -> bool:
    return not checkpoint._place.filesystem


def local_folder(checkpoint: Checkpoint) -> Path | None:
    """None for one in remote storage."""
    return checkpoint._files() if is_local(checkpoint) else None


class CheckpointUploadMode(enum.Enum):
    """How `report()` stores a checkpoint's files.

    `SYNC` returns once they are stored, and `ASYNC` stores them in the background. With `NO_UPLOAD`, you have put
    them into a folder of the run directory yourself.
    """

    ASYNC = "ASYNC"
    SYNC = "SYNC"
    NO_UPLOAD = "NO_UPLOAD"

    def default_delete_local_checkpoint_after_upload(self) -> bool:
        """Whether `report()` deletes the local folder in this mode, unless it is told otherwise."""
        return self is CheckpointUploadMode.ASYNC


class CheckpointConsistencyMode(enum.Enum):
    """Whether `get_all_reported_checkpoints()` waits until they are stored, or until they are validated too."""

    COMMITTED = "COMMITTED"
    VALIDATED = "VALIDATED"


class ReportedCheckpointStatus(enum.Enum):
    """How far a reported checkpoint has come. One that needs no validation stays `COMMITTED`."""

    COMMITTED = "COMMITTED"
    PENDING_VALIDATION = "PENDING_VALIDATION"
    VALIDATED = "VALIDATED"
    VALIDATION_TIMEOUT = "VALIDATION_TIMEOUT"
    VALIDATION_FAILED = "VALIDATION_FAILED"


@dataclass
class ReportedCheckpoint:
    """A checkpoint that the run keeps, with the metrics that rank 0 reported beside it."""

    checkpoint: Checkpoint
    metrics: dict[str, Any]
    status: ReportedCheckpointStatus = ReportedCheckpointStatus.COMMITTED


class ModelCheckpoint(Checkpoint):
    """A checkpoint that holds one model, and perhaps the preprocessor of its data."""

    def get_preprocessor(self) -> Any:
        """Returns the stored preprocessor, or None. It is unpickled, so open only checkpoints that you trust."""
        stored = self.get_metadata().get(_PREPROCESSOR_KEY)
        return None if stored is None else pickle.loads(bytes.fromhex(stored))

    def set_preprocessor(self, preprocessor: Any) -> None:
        """Stores any object that can be pickled in the checkpoint's metadata."""
        import cloudpickle  # only here, since every command loads this module

        self.update_metadata({_PREPROCESSOR_KEY: cloudpickle.dumps(preprocessor).hex()})

    @classmethod
    def _saved(
        cls: type[_Self], save: Callable[[str], object], name: str, preprocessor: Any, folder: str | None = None
    ) -> _Self:
        """`save` gets the path of `name` in the folder, which by default is a new temporary one."""
        if folder is not None and not os.path.isdir(folder):
            raise ValueError(f"{cls.__name__}.from_model(path): {folder} is not a folder.")
        checkpoint = cls(folder or tempfile.mkdtemp(prefix="checkpoint_"))
        save(os.path.join(checkpoint.path, name))
        if preprocessor is not None:
            checkpoint.set_preprocessor(preprocessor)
        return checkpoint
