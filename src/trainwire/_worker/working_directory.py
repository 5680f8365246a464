"""Lists the driver's working directory, so that hosts can tell whether they have it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

MAX_FILES = 10_000
MAX_BYTES = 500 << 20
_SKIPPED = frozenset({".git", ".hg", "__pycache__", "node_modules", "trainwire_results"})
_SKIPPED_IF_HOLDING = ("pyvenv.cfg", "conda-meta", "events.jsonl", "CACHEDIR.TAG")


@dataclass(frozen=True)
class Listing:
    root: Path
    files: dict[str, tuple[int, int]]  # size and time of change; it stops one past MAX_FILES

    def is_here(self) -> bool:
        """A file that the driver's own launch is writing, such as its log, may have grown since."""
        for name, (size, changed) in self.files.items():
            try:
                status = (self.root / name).stat()
            except OSError:
                return False
            if status.st_size != size and int(status.st_mtime) < changed:
                return False
        return self.root.is_dir()

    def excess(self) -> str:
        """How the folder passes what may be sent; empty if it does not."""
        if len(self.files) > MAX_FILES:
            return f"more than {MAX_FILES:,} files"
        return f"more than {MAX_BYTES >> 20} MiB" if sum(size for size, _ in self.files.values()) > MAX_BYTES else ""


def list_working_directory() -> Listing:
    root = Path.cwd()
    found = ((path, path.stat()) for path in islice(_files(root), MAX_FILES + 1))
    return Listing(root, {str(path.relative_to(root)): (stat.st_size, int(stat.st_mtime)) for path, stat in found})


def _files(root: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not _is_skipped(Path(parent, name))]
        yield from (path for name in names if os.access(path := Path(parent, name), os.R_OK) and path.is_file())


def _is_skipped(folder: Path) -> bool:
    return folder.name in _SKIPPED or any(os.path.exists(folder / marker) for marker in _SKIPPED_IF_HOLDING)
