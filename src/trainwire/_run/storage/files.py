"""Moves folders in bounded pieces, so that hosts need share no storage."""

from __future__ import annotations

import contextlib
import os
import stat
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote_to_bytes

import msgspec

CHUNK_BYTES = 1 << 20
_WRITE_BACK_BYTES = 32 * CHUNK_BYTES
_PERMISSIONS = 0o777

# By percent-encoded path: size and CRC-32. A file that the user stored has a negative serial number for the latter.
Manifest = dict[str, tuple[int, int]]


class Piece(msgspec.Struct, frozen=True):
    path: bytes  # relative; bytes, because a file name need not be valid text
    offset: int = 0
    data: bytes | None = None  # None: `path` is a folder
    last: bool = True
    mode: int | None = None  # None: as the umask has it


def read_pieces(folder: Path) -> Iterator[Piece]:
    """A file is read as a folder that holds only itself."""

    def fail(error: OSError) -> None:
        raise error

    if folder.is_file():
        yield Piece(b".")
        yield from file_pieces(folder, os.fsencode(folder.name))
        return
    for parent, _, names in os.walk(folder, onerror=fail, followlinks=True):
        relative = Path(parent).relative_to(folder)
        # The folder itself is mostly a temporary one, whose mode says nothing of who may read the files.
        yield Piece(os.fsencode(relative), mode=mode_of(Path(parent)) if relative.parts else None)
        for name in names:
            yield from file_pieces(folder / relative / name, os.fsencode(relative / name))


def file_pieces(path: Path, name: bytes) -> Iterator[Piece]:
    mode = mode_of(path)
    with path.open("rb") as file:
        offset, last = 0, False
        while not last:
            data = file.read(CHUNK_BYTES)
            last = len(data) < CHUNK_BYTES
            yield Piece(name, offset, data, last, mode)
            offset += len(data)


class FolderWriter:
    """Puts pieces, which come in order, into a folder, and notes each file's size and checksum.

    A file stays open until its last piece, because a mounted bucket uploads all of it whenever it is closed.
    """

    def __init__(self, folder: Path, durable: bool = False) -> None:
        self.folder = folder
        self.manifest: Manifest = {}
        self._durable = durable
        self._checksum = 0
        self._file: BinaryIO | None = None
        self._opened = contextlib.ExitStack()
        weakref.finalize(self, self._opened.close)  # for a writer that is dropped in mid-file

    def write(self, piece: Piece) -> None:
        relative = Path(os.fsdecode(piece.path))
        if relative.is_absolute() or ".." in relative.parts:
            raise ValueError(f"{relative} leads out of {self.folder}")
        target = self.folder / relative
        if piece.data is None:
            target.mkdir(parents=True, exist_ok=True)
            _set_mode(target, piece.mode, stat.S_IRWXU)
        else:
            self._write_data(target, piece, piece.data)
            if piece.last:
                self.manifest[quote(piece.path)] = (piece.offset + len(piece.data), self._checksum)

    def _write_data(self, target: Path, piece: Piece, data: bytes) -> None:
        self._checksum = zlib.crc32(data, self._checksum if piece.offset else 0)
        if self._file is None:
            self._file = self._opened.enter_context(target.open("r+b" if piece.offset else "wb"))
            self._file.seek(piece.offset)
            _set_mode(target, piece.mode, stat.S_IRUSR | stat.S_IWUSR)  # before it holds anything
        try:
            self._append(self._file, piece, data)
        except OSError:
            self._close()
            raise
        if piece.last:
            self._close()
            _set_mode(target, piece.mode, stat.S_IRUSR)

    def _append(self, file: BinaryIO, piece: Piece, data: bytes) -> None:
        file.write(data)
        file.flush()
        if self._durable and piece.last:
            os.fsync(file.fileno())
        elif self._durable and piece.offset % _WRITE_BACK_BYTES == 0 and hasattr(os, "posix_fadvise"):
            # This sets the disk to work now, and not only at the last piece.
            start = max(0, piece.offset - _WRITE_BACK_BYTES)
            os.posix_fadvise(file.fileno(), start, _WRITE_BACK_BYTES, os.POSIX_FADV_DONTNEED)

    def _close(self) -> None:
        self._file = None
        self._opened.close()


def mode_of(path: Path) -> int:
    return path.stat().st_mode & _PERMISSIONS


def _set_mode(path: Path, mode: int | None, at_least: int) -> None:
    if mode is not None:
        with contextlib.suppress(OSError):  # a mounted bucket has no modes
            path.chmod(mode & _PERMISSIONS | at_least | path.stat().st_mode & stat.S_ISGID)


def folder_totals(folder: Path) -> tuple[int, int]:
    """How many files `read_pieces` will find, and how many bytes."""
    walk = os.walk(folder, followlinks=True)
    sizes = [os.path.getsize(os.path.join(parent, name)) for parent, _, names in walk for name in names]
    return len(sizes), sum(sizes)


def manifest_totals(manifest: Manifest) -> tuple[int, int]:
    return len(manifest), sum(size for size, _ in manifest.values())


def find_damage(folder: Path, manifest: Manifest) -> str:
    """How the files differ from what was written; empty if they do not."""
    if not folder.is_dir():
        return "its folder is missing"
    for quoted, (size, checksum) in manifest.items():
        path = folder / name_of(quoted)
        if not path.is_file():
            return f"{quoted} is missing"
        if path.stat().st_size != size:
            return f"{quoted} has {path.stat().st_size:,} bytes, not {size:,}"
        if checksum >= 0 and checksum_of(path) != checksum:
            return f"{quoted} has been altered"
    return ""


def name_of(quoted: str) -> str:
    return os.fsdecode(unquote_to_bytes(quoted))


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(CHUNK_BYTES):
            checksum = zlib.crc32(data, checksum)
    return checksum
