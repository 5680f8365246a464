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
import socket
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO

import msgspec
from msgspec.structs import replace

from trainwire._agent.protocol.project import (
    CODE_SUFFIXES,
    TEXT_BYTES,
    Needed,
    ProjectEntry,
    ProjectManifest,
    WorkspaceLayout,
    digest_of,
)
from trainwire._run.storage.paths import write_atomically

FORMAT = 1
PROJECT, _RECORD, _IN_USE, _CHANGING, _UNTIDY = "project", ".record.json", ".in-use", ".changing", ".untidy"
_LARGE_BYTES = 1 << 20
_UNUSED_S = 30 * 86400
_OTHER_LAUNCH_S = 15.0
_MAX_SIBLINGS = 1000
# The shell costs nothing while it waits, and outlives an agent that is killed.
_TIDY_AT_END_OF_INPUT = ["sh", "-c", 'read -r _; exec "$@"', "sh", sys.executable, "-c"]
_TIDY = "import sys; sys.path[:] = sys.argv[2:]; from trainwire._agent import workspace as w; w.end_launch(sys.argv[1])"


class WorkspaceRecord(msgspec.Struct):
    format: int = FORMAT
    launch: str = ""
    began_ns: int = 0  # by the file system's clock
    is_filled: bool = False  # for that launch
    shared_copy: bytes = b""
    placed: list[ProjectEntry] = []  # the files, folders and links that we made
    deleted: list[ProjectEntry] = []  # those that the job has removed, code aside
    own: bytes = b""  # the host's own folder, in which the job may write too
    ended_ns: int = 0  # of the last launch, unless that is going on or was cut short
    pauses: list[tuple[int, int]] = []  # between launches

    def was_running(self, time_ns: int) -> bool:
        is_paused = any(start < time_ns < end for start, end in self.pauses)
        return self.began_ns <= time_ns <= (self.ended_ns or time_ns) and not is_paused

    def folder(self, home: Path) -> Path:
        """Where the job works."""
        return home / PROJECT if (home / PROJECT).exists() or not self.own else Path(os.fsdecode(self.own))


class Workspace:
    def __init__(self, manifest: ProjectManifest) -> None:
        self._manifest = manifest
        self._home = cache_folder() / "runs" / manifest.workspace
        self._home.mkdir(mode=0o700, exist_ok=True)
        self.folder = self._home / PROJECT
        self._inbox = self._home / f".inbox-{secrets.token_hex(4)}"
        self._in_use = (self._home / _IN_USE).open("a+b")
        self._tidier: subprocess.Popen[bytes] | None = None
        self._own: Path | None = None
        self._places: list[Path] = []  # where this host might have the project
        self._asked: set[str] = set()
        self._unlike_own: set[str] = set()
        self._job_wrote_in_own: set[str] = set()
        self._wanted: dict[str, ProjectEntry] = {}
        self.is_settled = False  # filled, and so beyond the reach of edits

    def hand_over(self) -> list[int]:
        """The launch lasts, and its private files stay, for as long as a process holds these descriptors."""
        stdin = self._start_tidier().stdin
        assert stdin
        return [self._in_use.fileno(), stdin.fileno()]

    def open(self, manifest: ProjectManifest) -> Needed:
        """Compares the snapshot with what this host has, and asks for the rest."""
        self._manifest = manifest
        _tidy_after_power_cut()
        record = self._claim()
        extra = self._compare_with_own(record)
        with changing(self._home):
            _save(self._home, replace(load_record(self._home), own=os.fsencode(self._own or "")))
        if self._own and not (self._unlike_own or record.shared_copy or (self._home / PROJECT).exists()):
            self.folder = self._own
            return Needed(b"", [], extra)
        self.folder = self._home / PROJECT
        self._wanted = self._plan()
        if any(entry.is_private for entry in manifest.entries):
            self._start_tidier()
        (self._home / _UNTIDY).write_text(socket.gethostname(), encoding="utf-8")
        shutil.rmtree(self._inbox, ignore_errors=True)  # an attempt that was cut short has left half a file
        self._inbox.mkdir()
        files = () if record.is_filled else (entry for entry in self._wanted.values() if entry.kind == "file")
        self._asked = {entry.digest for entry in files if not self._source(entry)}
        return Needed(os.fsencode(self._inbox), sorted(self._asked), extra)

    def fill(self) -> WorkspaceLayout:
        layout = WorkspaceLayout(
            os.fsencode(self.folder), os.fsencode(self._own or ""), os.path.isdir(self._manifest.root)
        )
        if self.folder != self._own:
            with changing(self._home):
                if not (record := load_record(self._home)).is_filled:
                    self._take_in()
                    self._update(record, layout)
                else:  # by a host that shares this home, and may have linked what is right only in its own folder
                    links = (old for old in record.placed if old.kind == "link" and old.name in self._wanted)
                    layout.differing += [old.path for old in links if self._wanted[old.name].kind != "link"]
            layout.stale += self._stale_code(record.began_ns)
            shutil.rmtree(self._inbox, ignore_errors=True)
            self.is_settled = True
        layout.kept += map(os.fsencode, self._job_wrote_in_own)
        for entry in self._manifest.entries:
            path = self.folder / entry.name
            if entry.kind in ("link", "left_out") and not os.path.exists(path):
                layout.lacking.append(entry.path)
            elif entry.kind == "left_out" and entry.size and path.stat().st_size != entry.size:
                layout.differing.append(entry.path)
        return layout

    def close(self, is_handed_over: bool = False) -> None:
        """`is_handed_over`: another process holds the descriptors."""
        self._in_use.close()
        if not is_handed_over:
            end_launch(self._home)
        if self._tidier and self._tidier.stdin:
            if not is_handed_over:
                self._tidier.kill()
                self._tidier.wait()
            self._tidier.stdin.close()

    def _start_tidier(self) -> subprocess.Popen[bytes]:
        self._tidier = self._tidier or subprocess.Popen(
            [*_TIDY_AT_END_OF_INPUT, _TIDY, str(self._home), *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        return self._tidier

    def _claim(self) -> WorkspaceRecord:
        deadline = time.monotonic() + _OTHER_LAUNCH_S
        while True:
            with changing(self._home):
                record = load_record(self._home)
                if record.launch == self._manifest.launch or _lock(self._in_use, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    _lock(self._in_use, fcntl.LOCK_SH)
                    return record if record.launch == self._manifest.launch else self._begin(record)
            if time.monotonic() >= deadline:
                raise OSError(f"another run of this name still works in {self.folder}. End it, or use another name.")
            time.sleep(0.2)

    def _begin(self, record: WorkspaceRecord) -> WorkspaceRecord:
        if not record.launch:
            record.began_ns = (self._home / _CHANGING).stat().st_ctime_ns
            if (name := os.fsdecode(self._manifest.shared_copy)) and (cache_folder() / name).is_dir():
                record.shared_copy = os.fsencode(cache_folder() / name)
        if record.ended_ns:
            record.pauses.append((record.ended_ns, _now_ns(self._home)))
        record.launch, record.is_filled, record.ended_ns = self._manifest.launch, False, 0
        _save(self._home, record)
        return record

    def _compare_with_own(self, record: WorkspaceRecord) -> list[bytes]:
        """Returns the extra code."""
        manifest = self._manifest
        in_home = manifest.root_in_home and os.path.join(os.path.expanduser(b"~"), manifest.root_in_home)
        self._places = [Path(os.fsdecode(one)) for one in (record.shared_copy, manifest.root, in_home) if one]
        self._own = next((place.resolve() for place in self._places if os.path.isdir(place)), None)
        self._unlike_own, self._job_wrote_in_own = set(), set()
        placed = {entry.path for entry in record.placed if entry.kind == "file"}
        for entry in manifest.entries:
            if not (self._own and _is_like(self._own / entry.name, entry)):
                is_new = self._own and _changed_at(self._own / entry.name) > record.began_ns
                is_jobs = is_new and entry.kind == "file" and not entry.is_code and entry.path not in placed
                (self._job_wrote_in_own if is_jobs else self._unlike_own).add(entry.name)
        extra = list(self._extra_code(self._own, record.began_ns)) if self._own and not record.shared_copy else []
        self._unlike_own |= set(map(os.fsdecode, set(extra) & set(manifest.hidden)))
        return extra

    def _extra_code(self, own: Path, began_ns: int) -> Iterator[bytes]:
        names = {entry.name for entry in self._manifest.entries}
        for folder in {"", *(os.path.dirname(entry.name) for entry in self._manifest.entries if entry.is_code)}:
            for name in {os.path.join(folder, one) for one in _names_in(own / folder)} - names:
                shadows_module = f"{name}.py" in names and os.path.exists(own / name / "__init__.py")
                if shadows_module or (name.endswith(CODE_SUFFIXES) and 0 < _changed_at(own / name) <= began_ns):
                    yield os.fsencode(name)

    def _stale_code(self, began_ns: int) -> Iterator[tuple[bytes, str]]:
        """An absolute path or an editable install leads to these. A newer setting may be the job's own work."""
        for entry in self._manifest.entries:
            if self._own and entry.is_code and entry.name in self._unlike_own:
                path = self._own / entry.name
                with contextlib.suppress(OSError):
                    is_old = path.suffix == ".py" or _changed_at(path) <= began_ns
                    if is_old and path.is_file() and path.stat().st_size <= TEXT_BYTES:
                        yield entry.path, digest_of(path)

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
                case "file" if entry.target and not entry.is_code and _is_like(Path(os.fsdecode(entry.target)), entry):
                    wanted[name] = ProjectEntry(entry.path, "link", target=entry.target)
                case "file" if name not in self._job_wrote_in_own:
                    wanted[name] = entry
                case "link" if not (own and _replaces_target(own / name, entry)):
                    wanted[name] = entry
        for name, target in self._links_to_rest(folders):
            if name not in self._unlike_own or name in entries:
                wanted.setdefault(name, ProjectEntry(os.fsencode(name), "link", target=os.fsencode(target)))
        return wanted

    def _links_to_rest(self, folders: set[str]) -> Iterator[tuple[str, Path]]:
        if own := self._own:
            for folder in folders:
                yield from ((os.path.join(folder, name), own / folder / name) for name in _names_in(own / folder))
        # For paths such as ../data, and for imports by way of the project's own name.
        place = own or next((one for one in self._places if os.path.isdir(one.parent)), self._places[0])
        siblings = {name for name in _names_in(place.parent) if not name.startswith(".")}
        if place.name and len(siblings) <= _MAX_SIBLINGS and not place.is_relative_to(cache_folder()):
            for name in sorted({*siblings, place.name} - {PROJECT}):
                yield f"../{name}", self.folder if name == place.name else place.parent / name

    def _source(self, entry: ProjectEntry) -> Path | None:
        if self._own and entry.name not in self._unlike_own:
            return self._own / entry.name
        with contextlib.suppress(OSError):
            os.utime(cached := cache_folder() / "files" / entry.digest)  # which keeps it there
            if cached.stat().st_size == entry.size:  # a power cut may have emptied it
                return cached
        return self._inbox / entry.digest if (self._inbox / entry.digest).exists() else None

    def _take_in(self) -> None:
        """A file that changed while it was sent, as a log does, is taken as it came, and one that went is left out."""
        files = [entry for entry in self._wanted.values() if entry.kind == "file"]
        came = {path.name: (digest_of(path), path.stat().st_size) for path in self._inbox.iterdir()}
        public = {entry.digest for entry in files} - {entry.digest for entry in files if entry.is_private}
        for name, (digest, _) in came.items():
            (self._inbox / name).replace((cache_folder() / "files" if name in public else self._inbox) / digest)
        for entry in files:
            digest, size = came.get(entry.digest, (entry.digest, entry.size))
            self._wanted[entry.name] = replace(entry, digest=digest, size=size)
            if entry.digest in self._asked and entry.digest not in came:
                del self._wanted[entry.name]
        for cached in (cache_folder() / "files").iterdir() if came else ():
            with contextlib.suppress(OSError):
                if cached.stat().st_mtime < time.time() - _UNUSED_S:
                    cached.unlink()

    def _update(self, record: WorkspaceRecord, layout: WorkspaceLayout) -> None:
        self.folder.mkdir(exist_ok=True)
        self._leave_deleted(record, layout)
        for old in reversed(record.placed):
            if _content(self._wanted.get(old.name)) != _content(old):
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

    def _leave_deleted(self, record: WorkspaceRecord, layout: WorkspaceLayout) -> None:
        """What the job has deleted or renamed stays so, until the user changes it or puts something in it."""
        names = {old.name for old in record.deleted if _content(self._wanted.get(old.name)) == _content(old)}
        names -= {str(folder) for name in self._wanted.keys() - names for folder in PurePath(name).parents}
        record.deleted = [self._wanted.pop(name) for name in sorted(names)]
        layout.kept += [old.path for old in record.deleted if old.kind == "file"]

    def _make_room(self, entry: ProjectEntry, old: ProjectEntry | None, layout: WorkspaceLayout) -> bool:
        """Returns whether the entry is to be placed."""
        path = self.folder / entry.name
        if not os.path.lexists(path):
            return True
        if entry.kind == "link" or (entry.kind == "folder" and path.is_dir()):
            return False
        is_same = old is not None and old.digest == entry.digest
        if (is_same and has_state(path, old)) or _is_like(path, entry):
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
            with contextlib.suppress(FileExistsError):  # without locks, another host may have been quicker
                path.symlink_to(os.fsdecode(entry.target))
        elif entry.kind == "folder":
            path.mkdir(exist_ok=True)
            path.chmod(entry.mode | 0o700)
        elif source := self._source(entry):
            draft = Path(shutil.copyfile(source, self._inbox / "draft"))
            draft.chmod(entry.mode | 0o400)
            os.utime(draft, (entry.mtime_s, entry.mtime_s))
            draft.rename(path)
        else:
            raise OSError(f"{entry.name} has gone from {cache_folder()} while the run started")


def is_in_use(home: Path) -> bool:
    with (home / _IN_USE).open("a+b") as in_use:
        return not _lock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _note_end(home: Path) -> None:
    """What changes in the host's own folder from now on is not this run's work."""
    with contextlib.suppress(OSError, ValueError), changing(home):
        if not is_in_use(home):
            _save(home, replace(load_record(home), ended_ns=_now_ns(home)))


def _now_ns(home: Path) -> int:
    """By the file system's clock."""
    os.utime(home / _CHANGING)
    return (home / _CHANGING).stat().st_ctime_ns


def end_launch(place: str | Path) -> None:
    _note_end(Path(place))
    tidy(place)


def _tidy_after_power_cut() -> None:
    """Only where a lock proves that the run has ended: some file systems have none, or none that other hosts see."""
    for mark in (cache_folder() / "runs").glob(f"*/{_UNTIDY}"):
        with contextlib.suppress(OSError, ValueError), mark.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if file.read().decode() == socket.gethostname():
                tidy(mark.parent)


def tidy(place: str | Path) -> None:
    """Unless the run still uses it, removes the private files and, unless it is small, the data that we put there."""
    home = Path(place)
    with contextlib.suppress(OSError, ValueError), changing(home), (home / _IN_USE).open("a+b") as in_use:
        if not ((home / _UNTIDY).exists() and _lock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)):
            return
        for inbox in home.glob(".inbox-*"):
            shutil.rmtree(inbox, ignore_errors=True)
        record, folder = load_record(home), home / PROJECT
        data = [entry for entry in record.placed if not entry.is_code]
        if record.is_filled and folder.exists():
            record.deleted += [entry for entry in data if not os.path.lexists(folder / entry.name)]
        record.is_filled = False
        _save(home, record)  # first, or after a crash the job would seem to have deleted the following
        is_large = sum(entry.size for entry in data) > _LARGE_BYTES
        for entry in [one for one in record.placed if one.is_private] + (data if is_large else []):
            if entry.kind == "file":
                _remove_if_untouched(folder, entry)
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
        elif not path.is_symlink() and (entry.is_private or has_state(path, entry)) and _is_like(path, entry):
            path.unlink()
            for compiled in _names_in(path.parent / "__pycache__") if path.suffix == ".py" else ():
                if compiled.startswith(f"{path.stem}."):
                    (path.parent / "__pycache__" / compiled).unlink()


def _content(entry: ProjectEntry | None) -> tuple[object, ...]:
    return (entry.kind, entry.digest, entry.target, entry.is_private, entry.mode) if entry else ()


def has_state(path: Path, entry: ProjectEntry | None) -> bool:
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
def cache_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trainwire")
    if not _make_cache(cache):  # a container's home may be read-only
        usual, cache = cache, Path(tempfile.gettempdir(), f"trainwire-cache-{os.getuid()}")
        cache.mkdir(mode=0o700, exist_ok=True)
        status = cache.lstat()
        if not (stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and _make_cache(cache)):
            raise OSError(f"neither {usual} nor {cache} is yours to write in. Set XDG_CACHE_HOME on that host.")
    return cache.resolve()


def _make_cache(cache: Path) -> bool:
    folders = [cache / "runs", cache / "files"]
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return all(os.access(folder, os.W_OK) for folder in folders)


@contextlib.contextmanager
def changing(home: Path) -> Iterator[None]:
    with (home / _CHANGING).open("a+b") as file:
        _lock(file, fcntl.LOCK_EX)  # the supervisor's limit on a call ends this wait
        yield


def _lock(file: IO[bytes], how: int) -> bool:
    try:
        fcntl.flock(file, how)
    except OSError as error:  # some network file systems have no locks, and training matters more
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def load_record(home: Path) -> WorkspaceRecord:
    if not (home / _RECORD).exists():
        return WorkspaceRecord()
    record = msgspec.json.decode((home / _RECORD).read_bytes(), type=WorkspaceRecord)
    if record.format != FORMAT:
        raise ValueError(f"{home / _RECORD} has format {record.format}, and this trainwire reads {FORMAT}")
    return record


def _save(home: Path, record: WorkspaceRecord) -> None:
    write_atomically(home / _RECORD, msgspec.json.encode(record), is_private=True)
