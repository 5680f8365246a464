"""Tells the folders that users give from their URIs and file systems."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Place:
    path: str
    filesystem: Any = None  # pyarrow's; None for a local folder

    def __str__(self) -> str:
        """Never the URI that was given, which may hold a secret key."""
        return self.path if self.filesystem is None else f"{self.filesystem.type_name}://{self.path}"

    def __truediv__(self, name: str) -> Place:
        return Place(f"{self.path.rstrip('/')}/{name}", self.filesystem)


def locate(path: str | os.PathLike[str], filesystem: Any, argument: str) -> Place:
    text = os.fspath(path).removeprefix("file://")
    if getattr(filesystem, "type_name", "") == "local" or (filesystem is None and "://" not in text):
        return Place(os.path.abspath(os.path.expanduser(text)))
    try:
        import pyarrow.fs
    except ImportError:
        raise ValueError(f"{argument}: remote storage needs pyarrow. Install trainwire's `s3` extra.") from None
    if filesystem is None:
        try:
            filesystem, text = pyarrow.fs.FileSystem.from_uri(text)
        except (OSError, ValueError) as error:
            cause = str(error).replace(text, "the URI")
            raise ValueError(f"{argument}: cannot open {text.partition('://')[0]}:// storage: {cause}") from None
    elif not isinstance(filesystem, pyarrow.fs.FileSystem):
        raise TypeError(f"{argument}: the file system must be a pyarrow.fs.FileSystem. Wrap fsspec's in PyFileSystem.")
    elif "://" in text:
        raise ValueError(f"{argument}: with a file system, give a path in it, such as bucket/runs, not a URI.")
    return Place(text.rstrip("/"), filesystem)


def local_filesystem() -> Any:
    import pyarrow.fs

    return pyarrow.fs.LocalFileSystem()


def write_atomically(path: Path, data: bytes, is_private: bool = False, like: Path | None = None) -> None:
    """Whatever happens, the file holds its old content or the new.

    It keeps its mode, or takes that of `like`, as far as that is private.
    """
    like = like or path
    mode = 0o600 if is_private else like.stat().st_mode & 0o666 if like.exists() else 0o666
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError:
        pass  # some network file systems cannot, and need not
    finally:
        os.close(fd)
