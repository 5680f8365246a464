"""Remote storage, through a pyarrow file system or in a mounted bucket: its files, and the lease on a directory.

A file is only ever written whole and in order, and nothing is renamed.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import math
import os
import secrets
import shutil
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar, cast

from trainwire._run.storage.paths import Place

T = TypeVar("T")
_BUFFER_BYTES = 8 << 20
MODES_FILE = ".modes.json"  # a bucket keeps no modes, so this lists those that are private or executable
RETRY_S = 10.0
UPLOAD_RETRY_S = 60.0  # giving up ends the run
_Operations = dict[str, Callable[[], object]]
_ADVICE = (
    "If it is a mounted bucket, give the bucket itself, as s3://BUCKET/PATH or gs://BUCKET/PATH, "
    "or mount it with Mountpoint's --allow-overwrite and --allow-delete"
)
LOCK_FILE = ".lock"
OWNER_FILE = ".owner"
TAKEN = "another live run is using it"
_RENEW_S = 3.0
_EXPIRY_S = 4 * _RENEW_S
_RACE_S = 0.3


class LeaseLostError(OSError):
    """Another run holds the directory now, so no retry can help."""


def read_bytes(place: Place) -> bytes | None:
    if not _is_file(place):
        return None
    with _open_to_read(place) as stream:
        return bytes(stream.read())


def write_bytes(place: Place, data: bytes, mode: int = 0o666) -> None:
    with _open_to_write(place, mode) as stream:
        stream.write(data)


def exists(place: Place) -> bool:
    if place.filesystem is None:
        return Path(place.path).exists()
    import pyarrow.fs

    return bool(place.filesystem.get_file_info(place.path).type != pyarrow.fs.FileType.NotFound)


def size_of(place: Place) -> int:
    if place.filesystem is None:
        return os.path.getsize(place.path) if exists(place) else 0
    return int(place.filesystem.get_file_info(place.path).size or 0)


def sizes_in(place: Place) -> dict[str, int | None]:
    """By relative path; None for a folder."""
    if place.filesystem is None:
        paths = Path(place.path).rglob("*")
        return {os.path.relpath(path, place.path): path.stat().st_size if path.is_file() else None for path in paths}
    import pyarrow.fs

    entries = place.filesystem.get_file_info(pyarrow.fs.FileSelector(place.path, allow_not_found=True, recursive=True))
    return {os.path.relpath(entry.path, place.path): entry.size if entry.is_file else None for entry in entries}


def upload_file(source: Path, target: Place) -> None:
    with source.open("rb") as file, _open_to_write(target, source.stat().st_mode | stat.S_IWUSR) as stream:
        while data := file.read(_BUFFER_BYTES):
            stream.write(data)
            if file.tell() % (8 * _BUFFER_BYTES) == 0:
                stream.flush()  # or S3's background writes would pile up in memory


def download_file(source: Place, target: Path, mode: int = 0o666) -> None:
    with _open_to_read(source) as stream, _open_to_write(Place(str(target)), mode) as file:
        shutil.copyfileobj(stream, file, _BUFFER_BYTES)


def upload_folder(source: Path, target: Place, attempt: Callable[[Callable[[], None]], None]) -> None:
    """`attempt` carries out each single write."""
    for parent, _, names in os.walk(source):
        relative = Path(parent).relative_to(source)
        folder = target / relative.as_posix() if relative.parts else target
        attempt(functools.partial(make_folder, folder))
        for name in names:
            if relative / name != Path(MODES_FILE):
                attempt(functools.partial(upload_file, Path(parent, name), folder / name))
    if modes := _unusual_modes(source):
        attempt(functools.partial(write_bytes, target / MODES_FILE, json.dumps({"format": 1, "modes": modes}).encode()))


def download_folder(source: Place, target: Path) -> None:
    if not exists(source):
        raise FileNotFoundError(f"There is no checkpoint at {source}.")
    target.mkdir(parents=True, exist_ok=True)
    sizes, modes = sizes_in(source), {}
    if sizes.pop(MODES_FILE, None):
        modes = _modes_in(source)
    for name in sorted(sizes):  # so that a folder has its mode before it holds anything
        if ".." in Path(name).parts:
            raise OSError(f"{name} leads out of {source}")
        path, is_folder = target / name, sizes[name] is None
        (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
        if not is_folder:
            download_file(source / name, path, 0o600 if name in modes else 0o666)
        if name in modes:
            with contextlib.suppress(OSError):  # the target may be a mounted bucket too
                path.chmod(modes[name] | (stat.S_IRWXU if is_folder else stat.S_IRUSR | stat.S_IWUSR))


def make_folder(place: Place) -> None:
    if place.filesystem is None:
        os.makedirs(place.path, exist_ok=True)
    else:
        place.filesystem.create_dir(place.path)


def remove_folder(place: Place) -> None:
    if place.filesystem is None:
        shutil.rmtree(place.path, ignore_errors=True)  # a bucket's folder may vanish with its last file
        return
    with contextlib.suppress(FileNotFoundError):
        place.filesystem.delete_dir(place.path)


def remove_file(place: Place) -> None:
    if place.filesystem is None:
        os.unlink(place.path)
    else:
        place.filesystem.delete_file(place.path)


def with_retries(action: Callable[[], T], seconds: float = RETRY_S) -> T:
    """Outlasts a server's restart, on top of the client's own quick retries."""
    deadline = math.inf
    while True:
        try:
            return action()
        except LeaseLostError:
            raise
        except OSError:
            deadline = min(deadline, time.monotonic() + seconds)
            if time.monotonic() >= deadline:
                raise
            time.sleep(1)


def _unusual_modes(folder: Path) -> dict[str, int]:
    modes = {}
    for path in folder.rglob("*"):
        mode = path.stat().st_mode & 0o777
        if mode & 0o555 != (0o555 if path.is_dir() else 0o444):
            modes[str(path.relative_to(folder))] = mode
    return modes


def _modes_in(folder: Place) -> dict[str, int]:
    try:
        listed = json.loads(read_bytes(folder / MODES_FILE) or b"")["modes"]
        return {name: mode & 0o777 for name, mode in listed.items()}
    except (ValueError, LookupError, TypeError, AttributeError):  # the files matter more, and stay private
        return dict.fromkeys(sizes_in(folder), 0o600)


def _is_file(place: Place) -> bool:
    if place.filesystem is None:
        return Path(place.path).is_file()
    return bool(place.filesystem.get_file_info(place.path).is_file)


def _open_to_read(place: Place) -> IO[bytes]:
    if place.filesystem is None:
        return open(place.path, "rb")
    return cast(IO[bytes], place.filesystem.open_input_stream(place.path, compression=None))


def _open_to_write(place: Place, mode: int) -> IO[bytes]:
    if place.filesystem is None:
        return open(place.path, "wb", opener=lambda name, flags: os.open(name, flags, mode & 0o777))
    return cast(IO[bytes], place.filesystem.open_output_stream(place.path, compression=None))


def missing_operation(folder: Path) -> str:
    """The first thing that a run does in its directory and that fails in `folder`, in words; empty if none does.

    A mounted bucket can do less than a disk, and only a trial tells.
    Raises ValueError if whole files cannot even be replaced and deleted there, as they can in remote storage.
    """
    trial = folder / f".trial-{secrets.token_hex(8)}"
    staged = trial / "staged"
    file = staged / "inner" / "file"
    try:
        file.parent.mkdir(parents=True)
        file.write_bytes(b"1")
        if missing := _first_failure(
            {
                "rename a folder": lambda: staged.rename(trial / "moved").rename(staged),
                "append to a file": lambda: _append(file),
                "rename a file": lambda: _replace(file),
            }
        ):
            basics: _Operations = {"overwrite a file": lambda: file.write_bytes(b"2"), "delete a file": file.unlink}
            if lacking := _first_failure(basics):
                raise ValueError(f"its file system cannot {missing} or {lacking}. {_ADVICE}")
        return missing
    finally:
        shutil.rmtree(trial, ignore_errors=True)


def _first_failure(operations: _Operations) -> str:
    for words, operation in operations.items():
        try:
            operation()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            return words
    return ""


def _append(path: Path) -> None:
    with path.open("a+b") as file:
        file.write(b"2")


def _replace(path: Path) -> None:
    draft = path.with_name("draft")
    draft.write_bytes(b"3")
    draft.replace(path)


class Lease:
    """Keeps two live runs out of one directory that has no locks, as in remote storage.

    The holder keeps rewriting the lock file. Others watch whether it changes, so no two clocks are compared.

    Who may write is in the owner file, which a run writes once and never removes. So a driver that wakes from a pause
    learns that it was replaced even if the other run has ended, and a late renewal wins nothing back.
    """

    def __init__(self, directory: Place, holder: str, notify: Callable[[str], None]) -> None:
        """`holder` names a local lock that the caller holds, so an earlier lease in that name is dead."""
        self._lock_file = directory / LOCK_FILE
        self._owner_file = directory / OWNER_FILE
        self._holder = holder.encode()
        self._token = secrets.token_hex(16).encode()
        self._is_lost = False
        self._checked_at = 0.0
        self._ended = threading.Event()
        self._await_expiry(notify)
        self._renew()
        write_bytes(self._owner_file, self._token)
        time.sleep(_RACE_S)  # of two that came at once, the later write wins
        if read_bytes(self._owner_file) != self._token:
            raise ValueError(TAKEN)
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewer.start()

    def check(self, max_age_s: float = 0.0) -> None:
        """Raises LeaseLostError, from then on, once another run has taken over. Call it right before each write."""
        if not self._is_lost and (now := time.monotonic()) >= self._checked_at + max_age_s:
            if read_bytes(self._owner_file) not in (self._token, None):  # no run removes the file
                self._is_lost = True
            self._checked_at = now
        if self._is_lost:
            raise LeaseLostError("another run has taken the directory")

    def close(self) -> None:
        self._ended.set()
        self._renewer.join(_EXPIRY_S)
        with contextlib.suppress(OSError):
            self.check()
            remove_file(self._lock_file)

    def _await_expiry(self, notify: Callable[[str], None]) -> None:
        seen = read_bytes(self._lock_file)
        if seen == b"":  # made only to be locked, or else in the middle of a renewal
            time.sleep(_RACE_S)
            seen = read_bytes(self._lock_file)
        if not seen or seen.startswith(self._holder):
            return
        notify(f"waiting up to {_EXPIRY_S:g} s to see whether the run that holds {self._lock_file} is alive")
        deadline = time.monotonic() + _EXPIRY_S
        while time.monotonic() < deadline and (now := read_bytes(self._lock_file)) is not None:
            if now != seen:
                raise ValueError(TAKEN)
            time.sleep(0.5)

    def _renew(self) -> None:
        write_bytes(self._lock_file, self._holder + b" " + secrets.token_hex(8).encode())

    def _keep_renewing(self) -> None:
        while not self._is_lost and not self._ended.wait(_RENEW_S):
            with contextlib.suppress(OSError):  # the next checkpoint will say if the storage or the lease is gone
                self.check()
                self._renew()
