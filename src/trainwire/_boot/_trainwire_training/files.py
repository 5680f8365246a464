"""Sees which files the job's own code and the libraries that save models write anew, and which settings it reads."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import traceback
import zlib
from typing import Any

from .._trainwire_stacks import OUR_FOLDER, is_users
from .looking import Observer, checksum, users_line

_MOST_FILES = 1000
_MOST_CONFIG_BYTES = 1 << 20
_CONFIGS = (".yaml", ".yml", ".toml")
# Libraries that write where the user says. Any other mostly keeps a cache or a lock, in a way that is safe.
_WRITES_FOR_USER = re.compile(r"/(torch/serialization\.py|numpy/lib/|pandas/(io|core)/|pathlib|gzip\.py|codecs\.py)")
_OUR_HOOKS = {"_is_called_by_user", "hear_open", "look_safely", "hear_event", "open_original"}
_SHARED = re.compile(r"nfs|lustre|gpfs|cifs|smb|ceph|beegfs|wekafs|gluster|fuse\.(?!overlay)")


class FileWatch:
    def __init__(self, observer: Observer) -> None:
        self.configs: dict[str, str] = {}  # by name, the checksums of those that were read before the first step
        self.sources: dict[str, str] = {}  # by path, those of the user's modules when they were imported
        self._observer = observer
        self._told = 0
        self._is_looking = False

    def hear_open(self, path: Any, _mode: object, flags: int) -> None:
        if self._is_looking or not isinstance(path, (str, os.PathLike)):
            return
        self._is_looking = True
        try:
            if flags & os.O_TRUNC and _is_called_by_user():
                self.hear_write(path)
            elif not (flags & os.O_ACCMODE or self._observer.steps) and str(path).endswith(_CONFIGS):
                self._note_config(os.fspath(path))
        finally:
            self._is_looking = False

    def hear_import(self, code: Any) -> None:
        file = getattr(code, "co_filename", "")
        if not self._observer.steps and file.endswith(".py") and is_users(file):
            with contextlib.suppress(OSError):
                self.sources[file] = checksum_of(file)

    def hear_write(self, path: Any) -> None:
        if self._told >= _MOST_FILES or not isinstance(path, (str, os.PathLike)):
            return
        real = os.path.realpath(path)
        if os.path.isdir(os.path.dirname(real)) and not real.startswith(("/dev/", "/proc/", "/sys/")):
            self._told += 1
            shown = os.fspath(path).encode(errors="replace").decode()
            self._observer.send(
                "wrote", file=_identity(real), path=shown, place=users_line(), step=self._observer.steps
            )

    def _note_config(self, path: str) -> None:
        if is_users(os.path.abspath(path)) and os.path.isfile(path) and os.path.getsize(path) <= _MOST_CONFIG_BYTES:
            self.configs[os.path.basename(path)] = checksum_of(path)


def checksum_of(path: str) -> str:
    """Line ends do not count."""
    with open(path, "rb") as file:
        return f"{zlib.crc32(b' '.join(file.read().splitlines())):08x}"


def _is_called_by_user() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        is_hook = file.startswith(OUR_FOLDER) and frame.f_code.co_name in _OUR_HOOKS
        if not (is_hook or _WRITES_FOR_USER.search(file)):
            return is_users(file)
    return False


def _identity(real: str) -> int:
    """The same on all hosts that see this very file, and on no others."""
    with open("/proc/self/mounts", encoding="utf-8", errors="replace") as lines:
        mounts = [line.split() for line in lines]
    source, top, kind = max(
        (one[:3] for one in mounts if f"{real}/".startswith(f"{one[1].rstrip('/')}/")), key=lambda one: len(one[1])
    )
    if _SHARED.match(kind) and source != "/dev/fuse":
        return checksum((source, real[len(top) :]))
    folder = os.stat(os.path.dirname(real))
    with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
        return checksum((boot.read(), folder.st_dev, folder.st_ino, os.path.basename(real)))
