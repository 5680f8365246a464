"""A snapshot of the user's folder, as hosts hear of it, and what they say of the results.

Paths are bytes, since they need not be text.
"""

from __future__ import annotations

import hashlib
import os
import sys
from pathlib import Path
from typing import Literal

from msgspec import Struct

from trainwire._run.storage.files import CHUNK_BYTES

CODE_SUFFIXES = (
    ".py",
    ".pyi",
    ".sh",
    ".yaml",
    ".yml",
    ".toml",
    ".cfg",
    ".ini",
    ".conf",
    ".gin",
    ".jsonnet",
)  # and settings
TEXT_BYTES = 1 << 19  # people edit no larger file
MARKER_PREFIX = ".trainwire-"  # of our own passing files in a project
SKIPPED = frozenset(
    {".git", ".hg", ".idea", ".vscode", ".DS_Store", ".ipynb_checkpoints", "__pycache__", "node_modules"}
    | {"trainwire_results"}
)
_SKIPPED_IF_HOLDING = (("pyvenv.cfg",), ("conda-meta",), ("CACHEDIR.TAG",), ("events.jsonl", ".lock"))


class ProjectEntry(Struct, frozen=True, omit_defaults=True):
    path: bytes  # relative
    kind: Literal["file", "folder", "link", "left_out"]  # a link to a file outside the project is that file
    mode: int = 0
    size: int = 0
    mtime_s: int = 0
    digest: str = ""
    target: bytes = b""  # of a link, also one to such a file: relative inside the project, and otherwise absolute
    is_private: bool = False  # it enters no cache, and goes when the run ends
    is_code: bool = False  # or settings: the user's version wins over one that has changed on the host

    @property
    def name(self) -> str:
        return os.fsdecode(self.path)


class ProjectManifest(Struct, frozen=True):
    root: bytes
    root_in_home: bytes | None
    workspace: str  # a folder's name, which is the same whenever this run is started
    launch: str  # tells this start of the run from others
    entries: list[ProjectEntry]  # each after its folder
    shared_copy: bytes = b""  # for a run that began when all runs of a folder shared one copy: that copy's name
    hidden: list[bytes] = []  # of a host's `extra`, what the job is not to see


class Needed(Struct):
    inbox: bytes  # the folder to send them to, each under its digest
    digests: list[str]
    extra: list[bytes] = []  # code that the host's own folder has beside the snapshot's, and that is not the job's work


class WorkspaceLayout(Struct):
    """Where a host's workers will work, and what they will find there."""

    folder: bytes
    own: bytes = b""  # the host's own folder at the project's path
    has_root: bool = True  # the project's own path exists on the host
    lacking: list[bytes] = []
    differing: list[bytes] = []  # the job gets the host's own, which is not the snapshot's
    stale: list[tuple[bytes, str]] = []  # code of which the host's own folder has another version, with its digest
    kept: list[bytes] = []  # the job has written these, and they differ from the snapshot's
    set_aside: list[bytes] = []  # the same, but they are code: their new names


class ResultFile(Struct, frozen=True, array_like=True):
    """One that a job has written in its project's folder on a host."""

    path: bytes  # relative
    size: int
    mtime_ns: int
    mode: int
    target: bytes = b""  # of a link


class WorkspaceUse(Struct):
    name: str
    size: int
    is_in_use: bool


class CacheUse(Struct):
    folder: bytes
    workspaces: list[WorkspaceUse]
    sent_bytes: int  # of the files that are kept so that they need not be sent again
    software_bytes: int


def never_travels(found: os.DirEntry[str]) -> bool:
    """Whether it is version control, an environment, a cache or a run directory."""
    if found.name in SKIPPED or found.name.startswith(MARKER_PREFIX):
        return True
    marks = _SKIPPED_IF_HOLDING if found.is_dir(follow_symlinks=False) else ()
    return any(all(os.path.exists(os.path.join(found, name)) for name in names) for names in marks)


def digest_of(path: Path, size: int = sys.maxsize) -> str:
    """Of the first `size` bytes."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while data := file.read(min(CHUNK_BYTES, size - file.tell())):
            digest.update(data)
    return digest.hexdigest()
