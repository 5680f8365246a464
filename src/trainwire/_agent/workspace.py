"""A run's own folder on a host that does not see the user's: the snapshot, links to the rest, and what the job wrote.

Only what we put there, and nothing has changed since, is ever replaced or removed. Hosts that share a home share the
workspace too, so every change is made under a lock.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO

import msgspec
from msgspec.structs import replace

from trainwire._agent.protocol.project import Needed, ProjectEntry, ProjectManifest, WorkspaceLayout, digest_of
from trainwire._run.storage.paths import write_atomically

FORMAT = 1
_PROJECT, _RECORD, _IN_USE, _CHANGING, _UNTIDY = "project", ".record.json", ".in-use", ".changing", ".untidy"
_LARGE_BYTES = 1 << 20
_UNUSED_S = 30 * 86400
_OTHER_LAUNCH_S = 15.0
_MAX_SIBLINGS = 1000
# The shell costs nothing while it waits, and outlives an agent that is killed.
_TIDY_AT_END_OF_INPUT = ["sh", "-c", 'read -r _; exec "$@"', "sh", sys.executable, "-c"]
_TIDY = "import sys; sys.path[:] = sys.argv[2:]; from trainwire._agent.workspace import tidy; tidy(sys.argv[1])"


class _WorkspaceRecord(msgspec.Struct):
    format: int = FORMAT
    launch: str = ""
    began_ns: int = 0  # by the file system's clock
    is_filled: bool = False  # for that launch
    shared_copy: bytes = b""
    placed: list[ProjectEntry] = []  # the files, folders and links that we made


class Workspace:
    def __init__(self, manifest: ProjectManifest) -> None:
        self._manifest = manifest
        self._home = _cache() / "runs" / manifest.workspace
        self._home.mkdir(mode=0o700, exist_ok=True)
        self.folder = self._home / _PROJECT
        self._inbox = self._home / f".inbox-{secrets.token_hex(4)}"
        self._in_use = (self._home / _IN_USE).open("a+b")
        self._tidier: subprocess.Popen[bytes] | None = None
        self._own: Path | None = None
        self._unlike_own: set[str] = set()
        self._job_wrote_in_own: set[str] = set()
        self._wanted: dict[str, ProjectEntry] = {}
        self.is_settled = False  # filled, and so beyond the reach of edits

    @property
    def descriptors(self) -> list[int]:
        """A process that holds these keeps the private files here."""
        return [self._in_use.fileno(), *([self._tidier.stdin.fileno()] if self._tidier and self._tidier.stdin else [])]

    def open(self, manifest: ProjectManifest) -> Needed:
        """Compares the snapshot with what this host has, and asks for the rest."""
        self._manifest = manifest
        for mark in self._home.parent.glob(f"*/{_UNTIDY}"):  # as after a power cut
            tidy(mark.parent)
        record = self._claim()
        self._compare_with_own(record)
        if self._own and not (self._unlike_own or record.shared_copy or (self._home / _PROJECT).exists()):
            self.folder = self._own
            return Needed(b"", [])
        self.folder = self._home / _PROJECT
        self._wanted = self._plan()
        if self._tidier is None and any(entry.is_private for entry in manifest.entries):
            self._tidier = subprocess.Popen(
                [*_TIDY_AT_END_OF_INPUT, _TIDY, str(self._home), *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        (self._home / _UNTIDY).touch()
        self._inbox.mkdir(exist_ok=True)
        files = () if record.is_filled else (entry for entry in self._wanted.values() if entry.kind == "file")
        return Needed(os.fsencode(self._inbox), list({entry.digest: 0 for entry in files if not self._source(entry)}))

    def fill(self) -> WorkspaceLayout:
        layout = WorkspaceLayout(os.fsencode(self.folder), os.fsencode(self._own or ""))
        if self.folder != self._own:
            with _changing(self._home):
                if not (record := _load(self._home)).is_filled:
                    self._take_in()
                    self._update(record, layout)
            shutil.rmtree(self._inbox, ignore_errors=True)
            self.is_settled = True
        layout.kept += map(os.fsencode, self._job_wrote_in_own)
        for entry in self._manifest.entries:
            path = self.folder / entry.name
            if entry.kind in ("link", "left_out") and not os.path.exists(path):
                layout.lacking.append(entry.path)
            elif entry.kind == "left_out" and entry.size and path.stat().st_size != entry.size:
                layout.of_other_size.append(entry.path)
        return layout

    def close(self, is_handed_over: bool = False) -> None:
        """`is_handed_over`: another process holds the descriptors."""
        self._in_use.close()
        if not is_handed_over:
            tidy(self._home)
        if self._tidier and self._tidier.stdin:
            if not is_handed_over:
                self._tidier.kill()
                self._tidier.wait()
            self._tidier.stdin.close()

    def _claim(self) -> _WorkspaceRecord:
        deadline = time.monotonic() + _OTHER_LAUNCH_S
        while True:
            with _changing(self._home):
                record = _load(self._home)
                if record.launch == self._manifest.launch or _lock(self._in_use, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    _lock(self._in_use, fcntl.LOCK_SH)
                    return record if record.launch == self._manifest.launch else self._begin(record)
            if time.monotonic() >= deadline:
                raise OSError(f"another run of this name still works in {self.folder}. End it, or use another name.")
            time.sleep(0.2)

    def _begin(self, record: _WorkspaceRecord) -> _WorkspaceRecord:
        if not record.launch:
            record.began_ns = (self._home / _CHANGING).stat().st_ctime_ns
            if (name := os.fsdecode(self._manifest.shared_copy)) and (_cache() / name).is_dir():
                record.shared_copy = os.fsencode(_cache() / name)
        record.launch, record.is_filled = self._manifest.launch, False
        _save(self._home, record)
        return record

    def _compare_with_own(self, record: _WorkspaceRecord) -> None:
        manifest = self._manifest
        in_home = manifest.root_in_home and os.path.join(os.path.expanduser(b"~"), manifest.root_in_home)
        places = (record.shared_copy, manifest.root, in_home)
        self._own = next((Path(os.fsdecode(one)).resolve() for one in places if one and os.path.isdir(one)), None)
        self._unlike_own, self._job_wrote_in_own = set(), set()
        placed = {entry.path for entry in record.placed if entry.kind == "file"}
        for entry in manifest.entries:
            if not (self._own and _is_like(self._own / entry.name, entry)):
                is_new = self._own and _changed_at(self._own / entry.name) > record.began_ns
                is_jobs = is_new and entry.kind == "file" and not entry.is_code and entry.path not in placed
                (self._job_wrote_in_own if is_jobs else self._unlike_own).add(entry.name)

    def _plan(self) -> dict[str, ProjectEntry]:
        """What the workspace should hold. A folder of the host's own is linked whole if it is right, and not code."""
        own, entries = self._own, {entry.name: entry for entry in self._manifest.entries}
        ours = self._unlike_own | {name for name, entry in entries.items() if entry.is_code}
        ours |= {str(folder) for name in ours for folder in PurePath(name).parents}
        wanted: dict[str, ProjectEntry] = {}
        folders = {""}
        for name, entry in entries.items():
            if os.path.dirname(name) not in folders:
                continue
            match entry.kind:
                case "folder" if name in ours or _is_folder(self.folder / name):
                    wanted[name] = entry
                    folders.add(name)
                case "file" if name not in self._job_wrote_in_own:
                    wanted[name] = entry
                case "link" if not (own and _replaces_target(own / name, entry)):
                    wanted[name] = entry
        if own:
            rest = [os.path.join(folder, name) for folder in folders for name in _names_in(own / folder)]
            siblings = [name for name in _names_in(own.parent) if name != _PROJECT and not name.startswith(".")]
            if len(siblings) <= _MAX_SIBLINGS and not own.is_relative_to(_cache()):
                rest += [f"../{name}" for name in siblings]  # for paths such as ../data
            for name in rest:
                target = self.folder if name == f"../{own.name}" else os.path.normpath(own / name)
                wanted.setdefault(name, ProjectEntry(os.fsencode(name), "link", target=os.fsencode(target)))
        return wanted

    def _source(self, entry: ProjectEntry) -> Path | None:
        if self._own and entry.name not in self._unlike_own:
            return self._own / entry.name
        with contextlib.suppress(OSError):
            os.utime(cached := _cache() / "files" / entry.digest)  # which keeps it there
            return cached
        return self._inbox / entry.digest if (self._inbox / entry.digest).exists() else None

    def _take_in(self) -> None:
        """A file that changed while it was sent, as a log does, is taken as it came."""
        files = [entry for entry in self._wanted.values() if entry.kind == "file"]
        came = {path.name: (digest_of(path), path.stat().st_size) for path in self._inbox.iterdir()}
        public = {entry.digest for entry in files} - {entry.digest for entry in files if entry.is_private}
        for name, (digest, _) in came.items():
            (self._inbox / name).replace((_cache() / "files" if name in public else self._inbox) / digest)
        for entry in files:
            digest, size = came.get(entry.digest, (entry.digest, entry.size))
            self._wanted[entry.name] = replace(entry, digest=digest, size=size)
        for cached in (_cache() / "files").iterdir() if came else ():
            with contextlib.suppress(OSError):
                if cached.stat().st_mtime < time.time() - _UNUSED_S:
                    cached.unlink()

    def _update(self, record: _WorkspaceRecord, layout: WorkspaceLayout) -> None:
        self.folder.mkdir(exist_ok=True)
        for old in reversed(record.placed):
            new = self._wanted.get(old.name)
            if not new or _content(new) != _content(old):
                _remove_if_untouched(self.folder, old)
        placed = {old.name: old for old in record.placed if os.path.lexists(self.folder / old.name)}
        folders, to_place = {"", ".."}, []
        for name, entry in self._wanted.items():
            if os.path.dirname(name) in folders:
                if self._make_room(entry, placed.get(name), layout):
                    to_place.append(entry)
                    placed[name] = entry
                if entry.kind == "folder" and (entry is placed.get(name) or _is_folder(self.folder / name)):
                    folders.add(name)
        record.placed = [placed[name] for name in sorted(placed)]
        _save(self._home, record)  # first, so that a crash leaves no private file unaccounted for
        for entry in to_place:
            self._place(entry)
        record.is_filled = True
        _save(self._home, record)

    def _make_room(self, entry: ProjectEntry, old: ProjectEntry | None, layout: WorkspaceLayout) -> bool:
        """Returns whether the entry is to be placed."""
        path = self.folder / entry.name
        if not os.path.lexists(path):
            return True
        if entry.kind == "link" or (entry.kind == "folder" and path.is_dir()):
            return False
        is_same = old is not None and old.digest == entry.digest
        if (is_same and _has_state(path, old)) or _is_like(path, entry):
            return False
        if is_same or not (entry.is_code or entry.kind == "folder"):
            layout.kept.append(entry.path)
            return False
        aside = f"{entry.name}.replaced-{secrets.token_hex(2)}"
        path.rename(self.folder / aside)
        layout.set_aside.append(os.fsencode(aside))
        return True

    def _place(self, entry: ProjectEntry) -> None:
        path = self.folder / entry.name
        if entry.kind == "link":
            path.symlink_to(os.fsdecode(entry.target))
        elif entry.kind == "folder":
            path.mkdir()
            path.chmod(entry.mode | 0o700)
        elif source := self._source(entry):
            draft = Path(shutil.copyfile(source, self._inbox / "draft"))
            draft.chmod(entry.mode | 0o400)
            os.utime(draft, (entry.mtime_s, entry.mtime_s))
            draft.rename(path)
        else:
            raise OSError(f"{entry.name} has gone from {_cache()} while the run started")


def tidy(place: str | Path) -> None:
    """Unless the run still uses it, removes the private files, and large ones that can be had again."""
    home = Path(place)
    with contextlib.suppress(OSError, ValueError), _changing(home), (home / _IN_USE).open("a+b") as in_use:
        if not ((home / _UNTIDY).exists() and _lock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)):
            return
        for inbox in home.glob(".inbox-*"):
            shutil.rmtree(inbox, ignore_errors=True)
        record = _load(home)
        for entry in record.placed:
            if entry.is_private or entry.size > _LARGE_BYTES:
                _remove_if_untouched(home / _PROJECT, entry)
        record.is_filled = False
        _save(home, record)
        (home / _UNTIDY).unlink()


def _remove_if_untouched(folder: Path, entry: ProjectEntry) -> None:
    path = folder / entry.name
    with contextlib.suppress(OSError):
        if str(path.parent.resolve()) != os.path.normpath(path.parent):
            return  # behind a link lie the user's own files
        if entry.kind == "folder":
            if _is_folder(path) and not _names_in(path):
                shutil.rmtree(path / "__pycache__", ignore_errors=True)
            path.rmdir()
        elif entry.kind == "link":
            if os.readlink(path) == os.fsdecode(entry.target):
                path.unlink()
        elif not path.is_symlink() and (entry.is_private or _has_state(path, entry)) and _is_like(path, entry):
            path.unlink()
            for compiled in _names_in(path.parent / "__pycache__") if path.suffix == ".py" else ():
                if compiled.startswith(f"{path.stem}."):
                    (path.parent / "__pycache__" / compiled).unlink()


def _content(entry: ProjectEntry) -> tuple[object, ...]:
    return entry.kind, entry.digest, entry.target, entry.is_private, entry.mode


def _has_state(path: Path, entry: ProjectEntry | None) -> bool:
    """Whether it has the size and the time that we gave it."""
    status = path.lstat()
    return entry is not None and (status.st_size, status.st_mtime_ns) == (entry.size, entry.mtime_s * 10**9)


def _is_like(path: Path, entry: ProjectEntry) -> bool:
    """Whether what lies there will do for the entry."""
    try:
        if entry.kind == "file":
            status = path.stat()
            may_run = bool(status.st_mode & 0o100) or not entry.mode & 0o100
            return path.is_file() and may_run and status.st_size == entry.size and digest_of(path) == entry.digest
        if entry.kind == "link":
            target = path.parent / os.fsdecode(entry.target)
            return _replaces_target(path, entry) or path.resolve() == target.resolve()
        return entry.kind == "left_out" or path.is_dir()
    except (OSError, RuntimeError):  # the latter for links in a circle
        return False


def _replaces_target(own: Path, link: ProjectEntry) -> bool:
    """Whether the host lacks the folder that a link leads out to, and has something of its own in the link's place."""
    return os.path.isabs(link.target) and not os.path.exists(link.target) and os.path.exists(own)


def _changed_at(path: Path) -> int:
    return path.stat().st_ctime_ns if os.path.isfile(path) else 0


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(set(os.listdir(folder)) - {"__pycache__"})
    except OSError:
        return []


@functools.cache
def _cache() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trainwire")
    try:
        for name in ("runs", "files"):
            (cache / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # a container's home may be read-only
        cache = Path(tempfile.mkdtemp(prefix="trainwire-cache-"))
        for name in ("runs", "files"):
            (cache / name).mkdir()
    return cache.resolve()


@contextlib.contextmanager
def _changing(home: Path) -> Iterator[None]:
    with (home / _CHANGING).open("a+b") as file:
        _lock(file, fcntl.LOCK_EX)  # the supervisor's limit on a call ends this wait
        yield


def _lock(file: IO[bytes], how: int) -> bool:
    try:
        fcntl.flock(file, how)
    except OSError as error:  # some network file systems have no locks, and training matters more
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def _load(home: Path) -> _WorkspaceRecord:
    if not (home / _RECORD).exists():
        return _WorkspaceRecord()
    record = msgspec.json.decode((home / _RECORD).read_bytes(), type=_WorkspaceRecord)
    if record.format != FORMAT:
        raise ValueError(f"{home / _RECORD} has format {record.format}, and this trainwire reads {FORMAT}")
    return record


def _save(home: Path, record: _WorkspaceRecord) -> None:
    write_atomically(home / _RECORD, msgspec.json.encode(record), is_private=True)
