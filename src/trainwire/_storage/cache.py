"""The driver's own copies of checkpoints that lie in remote storage."""

from __future__ import annotations

import secrets
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path

from trainwire._storage.index import Entry

CACHE_FOLDER = ".cache"
_LATEST = "latest"


class Cache:
    """A copy stays for as long as some user holds it. Any thread may call, and a commit waits for no download."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._copies: dict[Hashable, Path] = {}
        self._users: dict[Hashable, set[object]] = defaultdict(set)
        self._downloads: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def add_latest(self, entry: Entry, files: Path) -> None:
        """Moves the folder `files` in, and holds it until the next one comes."""
        copy = files.rename(self._new_path())
        self.release(_LATEST)
        with self._lock:
            self._users[_key(entry)].add(_LATEST)
            is_spare = self._copies.setdefault(_key(entry), copy) != copy
        if is_spare:
            shutil.rmtree(copy, ignore_errors=True)

    def hold(self, user: object, entry: Entry, download: Callable[[Path], None]) -> Path:
        """Readers of one checkpoint share one download."""
        key = _key(entry)
        with self._lock:
            self._users[key].add(user)
            downloading = self._downloads[key]
        with downloading:
            if copy := self._copies.get(key):
                return copy
            draft = self._new_path()
            try:
                download(draft)
                with self._lock:
                    copy = self._copies.setdefault(key, draft)
                return copy
            finally:
                if copy != draft:
                    shutil.rmtree(draft, ignore_errors=True)

    def release(self, user: object, entry: Entry | None = None) -> None:
        """Ends the user's hold on one checkpoint, or on all."""
        unused = []
        with self._lock:
            for key in [_key(entry)] if entry else list(self._users):
                self._users[key].discard(user)
                if not self._users[key]:
                    del self._users[key]
                    self._downloads.pop(key, None)
                    unused.append(self._copies.pop(key, None))
        for copy in filter(None, unused):
            shutil.rmtree(copy, ignore_errors=True)

    def _new_path(self) -> Path:
        self._folder.mkdir(exist_ok=True)
        return self._folder / secrets.token_hex(8)


def _key(entry: Entry) -> Hashable:
    """The files tell apart two checkpoints that have had one name."""
    return entry.name, entry.folder, tuple(entry.files.items())
