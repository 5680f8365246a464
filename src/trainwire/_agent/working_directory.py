"""Lists the driver's working directory, so that hosts can tell whether they have it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import secrets
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from trainwire._storage.files import checksum_of

MAX_FILES = 10_000
MAX_BYTES = 500 << 20
_COMPARED_UP_TO = 64 << 10  # code and settings; larger files are compared by size
_NOT_READ = -1  # as a checksum
_LINK = -1  # as a size
_FOLDER = (-2, 0)
_SKIPPED = frozenset({".git", ".hg", "__pycache__", "node_modules", "trainwire_results"})
_KEYS = frozenset({".ssh", ".gnupg", ".aws"})
_SKIPPED_IF_HOLDING = (("pyvenv.cfg",), ("conda-meta",), ("CACHEDIR.TAG",), ("events.jsonl", ".lock"))


@dataclass(frozen=True)
class Listing:
    folder: str  # not a Path, which Python 3.13 pickles under a name that earlier ones lack
    entries: dict[str, tuple[int, int]]  # size and checksum; it stops one past MAX_FILES
    taken_at: float
    key: str = ""  # set where hosts keep their copy from run to run; large files then have checksums too

    @property
    def root(self) -> Path:
        return Path(self.folder)

    def is_here(self) -> bool:
        # On shared storage, a log may have grown since the driver looked.
        return self.root.is_dir() and all(
            (self.root / name).is_dir() if size < 0 else self._matches(self.root, name, self.taken_at)
            for name, (size, _) in self.entries.items()
        )

    def kept_copy(self) -> Path:
        """Clears it of files that were sent before and are gone now. What the job itself wrote there stays."""
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trainwire")
        folder, record = cache / f"{self.root.name}-{self.key}", cache / f"{self.root.name}-{self.key}.json"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        gone: set[str] = set()
        with contextlib.suppress(OSError, ValueError):
            gone = set(json.loads(record.read_bytes())) - self.entries.keys()
        # Links first, since whatever is written or removed below one would hit the user's own files.
        for name in sorted({*gone, *self.entries}):
            if (folder / name).is_symlink() and (name in gone or not self._matches(folder, name, math.inf)):
                _remove(folder, name)
        for name in sorted(gone, reverse=True):
            _remove(folder, name)
        for name, fingerprint in self.entries.items():  # a file where a folder was, or the reverse
            path = folder / name
            is_other_kind = (fingerprint == _FOLDER) != _is_folder(path) or fingerprint[0] == _LINK
            if is_other_kind and os.path.lexists(path) and not path.is_symlink():
                path.rename(f"{path}.replaced-{secrets.token_hex(2)}")  # the job may have written there
        record.write_text(json.dumps(list(self.entries)))
        return folder

    def lacking_in(self, folder: Path) -> list[str]:
        return [name for name in self.entries if not self._matches(folder, name, math.inf)]

    def excess(self) -> str:
        """How the folder passes what may be sent; empty if it does not."""
        if len(self.entries) > MAX_FILES:
            return f"more than {MAX_FILES:,} files"
        size = sum(max(0, size) for size, _ in self.entries.values())
        return f"more than {MAX_BYTES >> 20} MiB" if size > MAX_BYTES else ""

    def _matches(self, folder: Path, name: str, newer_than: float) -> bool:
        size, checksum = self.entries[name]
        try:
            is_same = _fingerprint(folder / name, with_checksum=checksum != _NOT_READ) == (size, checksum)
            return is_same or (folder / name).lstat().st_mtime >= newer_than
        except OSError:
            return False


def list_working_directory(is_kept: bool = False) -> Listing:
    """`is_kept`: for hosts that keep their copy. Those are not sent what .gitignore lists."""
    root, taken_at = Path.cwd(), time.time() - 0.05  # file times lag the clock by a tick
    paths = list(islice(_entries(root, _GitIgnore().lists if is_kept else lambda path: False), MAX_FILES + 1))
    sizes = [0 if path.is_dir() else path.stat().st_size for path in paths]
    most = MAX_BYTES if is_kept and sum(sizes) <= MAX_BYTES else _COMPARED_UP_TO
    entries = {
        str(path.relative_to(root)): _fingerprint(path, size <= most) for path, size in zip(paths, sizes, strict=True)
    }
    key = hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{root}")).hexdigest()[:12]
    return Listing(str(root), entries, taken_at, key if is_kept else "")


def _fingerprint(path: Path, with_checksum: bool) -> tuple[int, int]:
    if path.is_symlink() and not path.is_file():  # a link to a file is sent as that file
        return _LINK, zlib.crc32(os.fsencode(os.readlink(path)))
    if path.is_dir():
        return _FOLDER
    return path.stat().st_size, checksum_of(path) if with_checksum else _NOT_READ


def _remove(folder: Path, name: str) -> None:
    """A folder only if it is empty, and nothing that lies behind a link."""
    path = folder / name
    with contextlib.suppress(OSError):
        if path.parent.resolve() == folder.resolve() / Path(name).parent:
            remove = os.rmdir if _is_folder(path) else os.unlink
            remove(path)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _entries(root: Path, is_ignored: Callable[[Path], bool]) -> Iterator[Path]:
    """Files, folders, and links to folders, which are not followed."""
    for parent, folders, names in os.walk(root):
        kept = [path for name in folders if not (_is_skipped(path := Path(parent, name)) or is_ignored(path))]
        folders[:] = [path.name for path in kept]
        yield from kept
        paths = (Path(parent, name) for name in names)
        yield from (path for path in paths if os.access(path, os.R_OK) and path.is_file() and not is_ignored(path))


def _is_skipped(folder: Path) -> bool:
    has_markers = any(all(os.path.exists(folder / name) for name in names) for names in _SKIPPED_IF_HOLDING)
    return has_markers or folder.name in _SKIPPED | _KEYS


class _GitIgnore:
    """The .gitignore files from the top of the repository down or, outside one, from the working directory."""

    def __init__(self) -> None:
        here = Path.cwd()
        self._top = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
        self._home = here if here == Path.home().resolve() else None
        self._specs: dict[Path, Any] = {}
        if any(self.lists(folder) for folder in (here, *here.parents) if self._top in folder.parents):
            self._top = here  # the user works in a folder that is ignored as a whole

    def lists(self, path: Path) -> bool:
        if path.parent == self._home and path.name.startswith("."):  # settings and credentials, and no project's
            return True
        for folder in takewhile(lambda folder: folder.is_relative_to(self._top), path.parents):
            name = path.relative_to(folder).as_posix() + ("/" if _is_folder(path) else "")
            if (spec := self._spec(folder)) and (verdict := spec.check_file(name).include) is not None:
                return bool(verdict)
        return False

    def _spec(self, folder: Path) -> Any:
        if folder not in self._specs:
            self._specs[folder] = None
            if (folder / ".gitignore").is_file():
                from pathspec import GitIgnoreSpec  # only the driver needs it

                text = (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="surrogateescape")
                self._specs[folder] = GitIgnoreSpec.from_lines(text.splitlines())
        return self._specs[folder]
