"""What runs have left on this host: the files that a job wrote in its project, and the room that all of it takes."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from trainwire._agent.protocol import requests
from trainwire._agent.protocol.project import CacheUse, ResultFile, WorkspaceUse, digest_of, never_travels
from trainwire._agent.workspace import (
    PROJECT,
    WorkspaceRecord,
    cache_folder,
    changing,
    has_state,
    is_in_use,
    load_record,
)


def answer(request: requests.OfResults) -> object:
    match request:
        case requests.MeasureCache():
            return _measure_cache()
        case requests.EmptyCache():
            for file in (cache_folder() / "files").iterdir():
                file.unlink(missing_ok=True)
            return None
    home = cache_folder() / "runs" / Path(request.workspace).name
    record = load_record(home)
    folder = record.folder(home)
    match request:
        case requests.ListResults():
            beside = _beside_project(home) if request.is_for_removal else []
            return [*_written(record, folder, request.is_for_removal), *beside]
        case requests.DigestResults():
            return [_digest(folder / os.fsdecode(path), size) for path, size in request.files]
        case requests.ReadResults():
            return [_read(folder / os.fsdecode(path), offset, size) for path, offset, size in request.ranges]
        case requests.RemoveWorkspace() if home.is_dir():
            with changing(home):
                if is_in_use(home):
                    raise OSError("a run still works there")
                _remove(home)
    return None


def _written(record: WorkspaceRecord, top: Path, is_for_removal: bool) -> Iterator[ResultFile]:
    """In the snapshot, that is all that we did not put there. In the host's own folder, only the time tells."""
    placed = {entry.name: entry for entry in record.placed}
    own = Path(os.fsdecode(record.own)) if record.own else None
    folders = [("", top == own)]
    while folders:
        folder, is_in_own = folders.pop()
        for found in [] if is_for_removal and is_in_own else _scan(top / folder, is_for_removal):
            name, path = os.path.join(folder, found.name), Path(found.path)
            ours = placed.get(name)
            with contextlib.suppress(OSError):  # the job has just removed it
                status, is_own = found.stat(follow_symlinks=False), is_in_own
                target = os.readlink(path) if found.is_symlink() else ""
                if ours and target == os.fsdecode(ours.target) != "":
                    if not own or Path(target) != own / name or os.path.islink(target):
                        continue
                    status, is_own, target = found.stat(), True, ""
                if stat.S_ISDIR(status.st_mode):
                    folders.append((name, is_own))
                    continue
                is_new = record.was_running(status.st_ctime_ns)
                is_sent = ours and ours.kind == "file" and has_state(path, ours)
                if (
                    (is_new or not is_own)
                    and not (is_own and is_for_removal)
                    and not is_sent
                    and (target or stat.S_ISREG(status.st_mode))
                ):
                    size, mode = 0 if target else status.st_size, status.st_mode & 0o777
                    yield ResultFile(os.fsencode(name), size, status.st_mtime_ns, mode, os.fsencode(target))


def _beside_project(home: Path) -> list[ResultFile]:
    """What a job has written to a path such as ../out, where the host had nothing."""
    others = [path for path in _scan(home, True) if path.name != PROJECT and not path.name.startswith(".")]
    sizes = {
        one.name: size_of(Path(one)) if one.is_dir() else one.stat().st_size for one in others if not one.is_symlink()
    }
    return [ResultFile(os.fsencode(f"../{name}"), size, 0, 0) for name, size in sizes.items()]


def _scan(folder: Path, takes_all: bool) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return [found for found in entries if (takes_all and found.name != "__pycache__") or not never_travels(found)]
    return []


def _digest(path: Path, size: int) -> str:
    """Empty for a file that has gone."""
    with contextlib.suppress(FileNotFoundError):
        return digest_of(path, size)
    return ""


def _read(path: Path, offset: int, size: int) -> bytes:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
    return b""


def _measure_cache() -> CacheUse:
    cache = cache_folder()
    homes = [home for home in sorted((cache / "runs").iterdir()) if home.is_dir()]
    workspaces = [WorkspaceUse(home.name, size_of(home), is_in_use(home)) for home in homes]
    software = sum(size_of(folder) for folder in cache.iterdir() if folder.name not in ("runs", "files"))
    return CacheUse(os.fsencode(cache), workspaces, size_of(cache / "files"), software)


def size_of(folder: Path) -> int:
    """No link is followed."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += os.lstat(os.path.join(parent, name)).st_size
    return size


def _remove(home: Path) -> None:
    for parent, folders, _ in os.walk(home):
        for path in (Path(parent, name) for name in folders):
            if not path.is_symlink():
                path.chmod(0o700)  # a job may have made its results read-only
    shutil.rmtree(home)
