"""Keeps a worker on the run's own code and settings, where the project's path holds other versions of them.

A worker that is restarted after the user has edited its folder stays there, so that its results land where they would
under torchrun. One that works in a snapshot may reach its host's own clone, by an absolute path or an editable install.
Their reads of the other versions are led to the originals.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import pathlib
import tempfile
import tokenize
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from trainwire._agent.protocol.events import Wrote
from trainwire._agent.protocol.project import digest_of
from trainwire._boot._trainwire_hooks import on_file_event


@dataclass(frozen=True)
class Edit:
    original: bytes
    digests: frozenset[str]  # of the other versions


@dataclass(frozen=True)
class ProjectFiles:
    """By absolute path."""

    watched: frozenset[str] = frozenset()  # text files that either the job or the user may change
    edits: dict[str, Edit] = field(default_factory=dict, repr=False)


def keep_to_snapshot(files: ProjectFiles, scratch: pathlib.Path, send: Callable[[Wrote], None]) -> None:
    originals = _Originals(files.edits, scratch)
    if originals.paths:
        _redirect_reads(originals)
    if files.watched:
        _watch_writes(set(files.watched), send)


class _Originals:
    def __init__(self, edits: dict[str, Edit], scratch: pathlib.Path) -> None:
        self.paths: dict[tuple[int, ...], str] = {}  # by the state of the edited file, which any write changes
        for path, edit in edits.items():
            with contextlib.suppress(OSError):  # a host that works in a copy lacks it, or has another
                if digest_of(pathlib.Path(path)) in edit.digests:
                    copy = pathlib.Path(tempfile.mkdtemp(dir=scratch), os.path.basename(path))
                    copy.write_bytes(edit.original)
                    self.paths[_state(path)] = str(copy)

    def of(self, file: Any) -> str | None:
        try:
            return None if isinstance(file, int) else self.paths.get(_state(file))
        except (OSError, TypeError, ValueError):
            return None


def _state(path: Any) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _redirect_reads(originals: _Originals) -> None:
    plain_open, plain_open_code, plain_get_code = builtins.open, io.open_code, SourceFileLoader.get_code

    def open_original(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        original = None if set(mode) & set("wax+") else originals.of(file)
        return plain_open(original or file, mode, *arguments, **options)

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not (original := originals.of(loader.path)):
            return plain_get_code(loader, name)
        # Never through __pycache__, where the original's bytecode would pass for the edited file's.
        return compile(pathlib.Path(original).read_bytes(), loader.path, "exec", dont_inherit=True)

    open_original.__module__, open_original.__qualname__ = "builtins", "open"  # by which it is pickled
    builtins.open = io.open = open_original
    io.open_code = lambda path: plain_open_code(originals.of(path) or path)
    SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]
    # These two have bound `open` already. Tracebacks and `inspect` read through the first.
    tokenize._builtin_open = open_original  # type: ignore[attr-defined]
    pathlib.Path.open = open_original  # type: ignore[assignment, method-assign]


def _watch_writes(watched: set[str], send: Callable[[Wrote], None]) -> None:
    pid, names = os.getpid(), {os.path.basename(path) for path in watched}

    def hear(target: Any) -> None:
        with contextlib.suppress(OSError, TypeError, ValueError):  # a descriptor, or a path that the call will refuse
            target = os.fsdecode(target)
            if (
                os.path.basename(target) in names
                and os.getpid() == pid
                and (path := os.path.realpath(target)) in watched
            ):
                watched.discard(path)
                send(Wrote(os.fsencode(path)))

    on_file_event("open", lambda path, _, flags: hear(path) if flags & os.O_ACCMODE != os.O_RDONLY else None)
    on_file_event("os.rename", lambda _, target, *__: hear(target))
