"""Lists the driver's working directory, so that hosts can tell whether they have it."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

MAX_FILES = 10_000
MAX_BYTES = 500 << 20
_COMPARED_UP_TO = 64 << 10  # code and settings; larger files are compared by size
_SKIPPED = frozenset({".git", ".hg", "__pycache__", "node_modules", "trainwire_results"})
_SKIPPED_IF_HOLDING = ("pyvenv.cfg", "conda-meta", "events.jsonl", "CACHEDIR.TAG")


@dataclass(frozen=True)
class Listing:
    root: Path
    entries: dict[str, tuple[int, int]]  # size and checksum; it stops one past MAX_FILES
    taken_at: float

    def is_here(self) -> bool:
        return self.root.is_dir() and all(self._matches(self.root / name, seen) for name, seen in self.entries.items())

    def excess(self) -> str:
        """How the folder passes what may be sent; empty if it does not."""
        if len(self.entries) > MAX_FILES:
            return f"more than {MAX_FILES:,} files"
        size = sum(size for size, _ in self.entries.values())
        return f"more than {MAX_BYTES >> 20} MiB" if size > MAX_BYTES else ""

    def _matches(self, path: Path, seen: tuple[int, int]) -> bool:
        try:
            # On shared storage, a log may have grown since the driver looked.
            return _fingerprint(path) == seen or path.stat().st_mtime >= self.taken_at
        except OSError:
            return False


def list_working_directory() -> Listing:
    root, taken_at = Path.cwd(), time.time() - 0.05  # file times lag the clock by a tick
    paths = islice(_entries(root), MAX_FILES + 1)
    return Listing(root, {str(path.relative_to(root)): _fingerprint(path) for path in paths}, taken_at)


def _fingerprint(path: Path) -> tuple[int, int]:
    if path.is_dir():
        return 0, 0
    size = path.stat().st_size
    return size, zlib.crc32(path.read_bytes()) if size <= _COMPARED_UP_TO else 0


def _entries(root: Path) -> Iterator[Path]:
    """Files, folders, and links to folders, which are not followed."""
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not _is_skipped(Path(parent, name))]
        yield from (Path(parent, name) for name in folders)
        yield from (path for name in names if os.access(path := Path(parent, name), os.R_OK) and path.is_file())


def _is_skipped(folder: Path) -> bool:
    return folder.name in _SKIPPED or any(os.path.exists(folder / marker) for marker in _SKIPPED_IF_HOLDING)
