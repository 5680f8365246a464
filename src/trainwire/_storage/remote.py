"""Files in remote storage, through a pyarrow file system."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from trainwire._storage.paths import Place

T = TypeVar("T")

_BUFFER_BYTES = 8 << 20
RETRY_S = 10.0
UPLOAD_RETRY_S = 60.0  # giving up ends the run


def read_bytes(place: Place) -> bytes | None:
    if not _info(place).is_file:
        return None
    with place.filesystem.open_input_stream(place.path, compression=None) as stream:
        return bytes(stream.read())


def write_bytes(place: Place, data: bytes) -> None:
    with place.filesystem.open_output_stream(place.path, compression=None) as stream:
        stream.write(data)


def exists(place: Place) -> bool:
    import pyarrow.fs

    return bool(_info(place).type != pyarrow.fs.FileType.NotFound)


def size_of(place: Place) -> int:
    return int(_info(place).size or 0)


def sizes_in(place: Place) -> dict[str, int | None]:
    """By relative path; None for a folder."""
    import pyarrow.fs

    entries = place.filesystem.get_file_info(pyarrow.fs.FileSelector(place.path, allow_not_found=True, recursive=True))
    return {os.path.relpath(entry.path, place.path): entry.size if entry.is_file else None for entry in entries}


def upload_file(source: Path, target: Place) -> None:
    with source.open("rb") as file, target.filesystem.open_output_stream(target.path, compression=None) as stream:
        while data := file.read(_BUFFER_BYTES):
            stream.write(data)
            if file.tell() % (8 * _BUFFER_BYTES) == 0:
                stream.flush()  # or S3's background writes would pile up in memory


def download_file(source: Place, target: Path) -> None:
    with source.filesystem.open_input_stream(source.path, compression=None) as stream, target.open("wb") as file:
        shutil.copyfileobj(stream, file, _BUFFER_BYTES)


def upload_folder(source: Path, target: Place) -> None:
    for parent, _, names in os.walk(source):
        relative = Path(parent).relative_to(source)
        folder = target / relative.as_posix() if relative.parts else target
        with_retries(functools.partial(folder.filesystem.create_dir, folder.path), UPLOAD_RETRY_S)
        for name in names:
            with_retries(functools.partial(upload_file, Path(parent, name), folder / name), UPLOAD_RETRY_S)


def download_folder(source: Place, target: Path) -> None:
    if not exists(source):
        raise FileNotFoundError(f"There is no checkpoint at {source}.")
    target.mkdir(parents=True, exist_ok=True)
    for name, size in sizes_in(source).items():
        if ".." in Path(name).parts:
            raise OSError(f"{name} leads out of {source}")
        (target / name if size is None else (target / name).parent).mkdir(parents=True, exist_ok=True)
        if size is not None:
            download_file(source / name, target / name)


def remove_folder(place: Place) -> None:
    with contextlib.suppress(FileNotFoundError):
        place.filesystem.delete_dir(place.path)


def with_retries(action: Callable[[], T], seconds: float = RETRY_S) -> T:
    """Outlasts a server's restart, on top of the client's own quick retries."""
    deadline = math.inf
    while True:
        try:
            return action()
        except OSError:
            deadline = min(deadline, time.monotonic() + seconds)
            if time.monotonic() >= deadline:
                raise
            time.sleep(1)


def _info(place: Place) -> Any:
    return place.filesystem.get_file_info(place.path)
