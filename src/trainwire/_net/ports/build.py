"""Compiles the C library. The package's build runs this file before trainwire is installed, so it imports none."""

from __future__ import annotations

import contextlib
import os
import platform
import secrets
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_FOLDER = Path(__file__).parent
_OPTIONS = ("-std=gnu11", "-O2", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden")
_COMPILE_S = 600  # a cross-compiler first builds its C library


def library_for(system: str = sys.platform, machine: str = platform.machine()) -> Path:
    """Each processor has a folder, since one copy of trainwire may be sent to hosts of several kinds."""
    return _FOLDER / f"{system}-{machine}" / "libtrainwire-ports.so.1"


def compile_library(target: Path, compiler: Sequence[str] = ()) -> None:
    """Raises OSError or SubprocessError. By default it takes the compiler and its flags from CC and CFLAGS."""
    compiler = compiler or shlex.split(f"{os.environ.get('CC') or 'cc'} {os.environ.get('CFLAGS', '')}")
    target.parent.mkdir(exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(4)}.so")  # hosts may share the folder
    try:
        command = [*compiler, *_OPTIONS, "-o", str(draft), *map(str, sorted(_FOLDER.glob("*.c"))), "-ldl"]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=_COMPILE_S)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def fit_to_this_host() -> None:
    """For a copy that a driver has sent, which may have been built for macOS, another processor or a newer glibc."""
    import ctypes

    if sys.platform != "linux":
        return
    try:
        ctypes.CDLL(str(library_for()))
    except OSError:
        try:
            compile_library(library_for())
        except (OSError, subprocess.SubprocessError):
            with contextlib.suppress(OSError):  # a run that needs the library then says that it is missing
                library_for().unlink()
