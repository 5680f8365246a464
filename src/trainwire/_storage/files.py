"""Moves folders in bounded pieces, so that hosts need share no storage."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

CHUNK_BYTES = 1 << 20


class Piece(msgspec.Struct, frozen=True):
    path: bytes  # relative; bytes, because a file name need not be valid text
    offset: int = 0
    data: bytes | None = None  # None: `path` is a folder
    last: bool = True
    executable: bool = False
    link: bytes | None = None


def read_pieces(folder: Path) -> Iterator[Piece]:
    def fail(error: OSError) -> None:
        raise error

    for parent, _, names in os.walk(folder, onerror=fail, followlinks=True):
        relative = Path(parent).relative_to(folder)
        yield Piece(os.fsencode(relative))
        for name in names:
            yield from _file_pieces(folder, relative / name)


def read_files(folder: Path, names: Iterable[str]) -> Iterator[Piece]:
    """Only the named entries, each after the folder that holds it. A link to a folder stays a link."""
    yield Piece(b".")
    for name in names:
        path = folder / name
        if not path.is_dir():
            yield from _file_pieces(folder, Path(name))
        else:
            yield Piece(os.fsencode(name), link=os.fsencode(os.readlink(path)) if path.is_symlink() else None)


def _file_pieces(folder: Path, relative: Path) -> Iterator[Piece]:
    executable = os.access(folder / relative, os.X_OK)
    with (folder / relative).open("rb") as file:
        offset, last = 0, False
        while not last:
            data = file.read(CHUNK_BYTES)
            last = len(data) < CHUNK_BYTES
            yield Piece(os.fsencode(relative), offset, data, last, executable)
            offset += len(data)


def write_piece(folder: Path, piece: Piece) -> None:
    relative = Path(os.fsdecode(piece.path))
    if relative.is_absolute() or ".." in relative.parts:
        raise ValueError(f"{relative} leads out of {folder}")
    target = folder / relative
    if piece.link is not None:
        target.symlink_to(os.fsdecode(piece.link))
        return
    if piece.data is None:
        target.mkdir(parents=True, exist_ok=True)
        return
    with target.open("r+b" if piece.offset else "wb") as file:
        file.seek(piece.offset)
        file.write(piece.data)
        if piece.last:
            file.flush()
            os.fsync(file.fileno())
    if piece.executable:
        target.chmod(target.stat().st_mode | stat.S_IXUSR)


def merge_into(target: Path, source: Path) -> None:
    """Moves the files of `source` into `target`, in place of any with the same name."""
    if not target.exists():
        source.rename(target)
        return
    for entry in list(source.iterdir()):
        if entry.is_dir():
            merge_into(target / entry.name, entry)
        else:
            entry.replace(target / entry.name)
    shutil.rmtree(source)
