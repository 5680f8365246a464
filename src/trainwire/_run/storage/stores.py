"""Where a run's checkpoints lie: in its folder, or in remote storage."""

from __future__ import annotations

import contextlib
import functools
import secrets
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from trainwire._run.storage import remote
from trainwire._run.storage.files import find_damage, name_of
from trainwire._run.storage.index import Entry
from trainwire._run.storage.paths import Place, sync_folder, write_atomically
from trainwire._run.storage.remote import Lease

_LEASE_AGE_S = 1.0
CACHE_FOLDER = ".cache"
_LATEST = "latest"


class CheckpointStore(Protocol):
    place: Place

    def read(self, name: str) -> bytes | None:
        """A small file of the run's."""

    def write(self, name: str, data: bytes) -> None:
        """Replaces it in one step."""

    def delete(self, name: str) -> None:
        """A small file that is of no more use. It stays if that fails."""

    def has(self, name: str, retry_s: float = remote.RETRY_S) -> bool: ...

    def keeping_on_failure(self, whole: Path) -> contextlib.AbstractContextManager[None]:
        """Around all that storing `whole` takes. If a server fails meanwhile, the files are kept for the user."""

    def put(self, entry: Entry, whole: Path, add_to_index: Callable[[Entry], None]) -> None:
        """Takes in the folder `whole`. Calls `add_to_index` once it is safe, and before any earlier one is touched."""

    def remove(self, entry: Entry) -> None: ...

    def place_of(self, entry: Entry) -> Place: ...

    def local_copy(self, entry: Entry) -> Path:
        """A folder on this machine that holds its files, as far as they exist. It stays while the entry is kept."""

    def release_local_copies(self) -> None:
        """Says that nobody reads what `local_copy` has returned so far."""

    def reading(self, entry: Entry) -> contextlib.AbstractContextManager[Path]:
        """Like `local_copy`, but a download takes up room only until the block ends."""

    def find_damage_quickly(self, entry: Entry) -> str:
        """Like `find_damage`, but it downloads nothing."""


class LocalStore:
    def __init__(self, folder: Path) -> None:
        self.place = Place(str(folder))
        self._folder = folder

    def read(self, name: str) -> bytes | None:
        return (self._folder / name).read_bytes() if (self._folder / name).is_file() else None

    def write(self, name: str, data: bytes) -> None:
        write_atomically(self._folder / name, data, _is_private(name))

    def delete(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / name).unlink()

    def has(self, name: str, retry_s: float = 0) -> bool:
        return (self._folder / name).exists()

    def keeping_on_failure(self, whole: Path) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # a full disk needs the room back

    def put(self, entry: Entry, whole: Path, add_to_index: Callable[[Entry], None]) -> None:
        for folder in (whole, whole.parent):
            sync_folder(folder)
        entry = replace(entry, staged=str(whole.relative_to(self._folder)))
        add_to_index(entry)
        self.move_in(entry)

    def move_in(self, entry: Entry) -> None:
        """Also finishes a `put` that a crash cut short."""
        staged, target = self.local_copy(entry), self._folder / entry.location
        if staged != target:
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                target.rename(staged.with_name(f"replaced-{secrets.token_hex(4)}"))
            staged.rename(target)
            sync_folder(target.parent)

    def remove(self, entry: Entry) -> None:
        shutil.rmtree(self._folder / entry.location, ignore_errors=True)

    def place_of(self, entry: Entry) -> Place:
        return Place(str(self.local_copy(entry)))

    def local_copy(self, entry: Entry) -> Path:
        return self._folder / (entry.staged if entry.staged and self.has(entry.staged) else entry.location)

    def release_local_copies(self) -> None:
        """They are the checkpoints themselves."""

    def reading(self, entry: Entry) -> contextlib.AbstractContextManager[Path]:
        return contextlib.nullcontext(self.local_copy(entry))

    def find_damage_quickly(self, entry: Entry) -> str:
        return find_damage(self.local_copy(entry), entry.files)


class RemoteStore:
    """For storage that cannot rename. The latest checkpoint stays in a local cache too, for a quick restart."""

    def __init__(self, place: Place, working_folder: Path, lease: Lease | None = None) -> None:
        """Without a lease it can only read."""
        self.place = place
        self._working_folder = working_folder
        self._cache = Cache(working_folder / CACHE_FOLDER)
        self._lease = lease

    def read(self, name: str) -> bytes | None:
        return remote.read_bytes(self.place / name)

    def write(self, name: str, data: bytes) -> None:
        self._change(lambda: remote.write_bytes(self.place / name, data, 0o600 if _is_private(name) else 0o666))

    def delete(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._change(lambda: remote.remove_file(self.place / name), retry_s=0)

    def has(self, name: str, retry_s: float = remote.RETRY_S) -> bool:
        return remote.with_retries(lambda: remote.exists(self.place / name), retry_s)

    @contextlib.contextmanager
    def keeping_on_failure(self, whole: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = whole.rename(self._working_folder / f"unsent-{secrets.token_hex(4)}")
            raise OSError(f"{error.strerror or error}. Its files are kept in {kept}") from error

    def put(self, entry: Entry, whole: Path, add_to_index: Callable[[Entry], None]) -> None:
        if self.has(entry.name, remote.UPLOAD_RETRY_S):
            entry = replace(entry, folder=f"{entry.name}.{secrets.token_hex(4)}")
        target = self.place_of(entry)
        self._change(lambda: remote.make_folder(target), remote.UPLOAD_RETRY_S)
        # A later run keeps out of a folder that exists, so the lease need not be read again for each small file.
        remote.upload_folder(whole, target, lambda write: self._change(write, remote.UPLOAD_RETRY_S, _LEASE_AGE_S))
        add_to_index(entry)
        self._cache.add_latest(entry, whole)

    def remove(self, entry: Entry) -> None:
        self._cache.release(self, entry)
        with contextlib.suppress(OSError):  # it is no longer listed, so it only takes up room
            self._change(lambda: remote.remove_folder(self.place_of(entry)), retry_s=0)

    def place_of(self, entry: Entry) -> Place:
        return self.place / entry.location

    def local_copy(self, entry: Entry) -> Path:
        return self._cache.hold(self, entry, functools.partial(self._download, entry))

    def release_local_copies(self) -> None:
        self._cache.release(self)

    @contextlib.contextmanager
    def reading(self, entry: Entry) -> Iterator[Path]:
        reader = object()
        try:
            yield self._cache.hold(reader, entry, functools.partial(self._download, entry))
        finally:
            self._cache.release(reader, entry)

    def find_damage_quickly(self, entry: Entry) -> str:
        sizes = remote.sizes_in(self.place_of(entry))
        wrong = [name for name, (size, _) in entry.files.items() if sizes.get(name_of(name)) != size]
        return f"{wrong[0]} is missing or has the wrong size" if wrong else ""

    def _download(self, entry: Entry, target: Path) -> None:
        if self.has(entry.location):
            remote.with_retries(lambda: remote.download_folder(self.place_of(entry), target))

    def _change(self, change: Callable[[], None], retry_s: float = remote.RETRY_S, lease_age_s: float = 0.0) -> None:
        """Every write and delete goes through here. Each retry checks the lease again."""

        def fenced() -> None:
            assert self._lease, "the store was opened for reading"
            self._lease.check(lease_age_s)
            change()

        remote.with_retries(fenced, retry_s)


def _is_private(name: str) -> bool:
    return name.endswith(".pickle")  # a config may hold a token


class Cache:
    """The driver's own copies of checkpoints that lie in remote storage.

    A copy stays for as long as some user holds it. Any thread may call, and a commit waits for no download.
    """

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
