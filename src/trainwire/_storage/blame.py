"""Tells an error of the run directory from any other OSError."""

from __future__ import annotations

import errno
import os
import shutil
import traceback
from pathlib import Path

_STORAGE = Path(__file__).parent


def came_from_run_directory(error: OSError, run_path: Path) -> bool:
    paths = [name for name in (error.filename, error.filename2) if isinstance(name, str | bytes | os.PathLike)]
    if paths:
        return any(Path(os.path.abspath(os.fsdecode(path))).is_relative_to(run_path) for path in paths)
    # A write to an open file, or to a bucket, names no path.
    if error.errno == errno.ENOSPC and run_path.is_dir() and not shutil.disk_usage(run_path).free:
        return True
    # The user's own checkpoints go through checkpoint.py.
    files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [file for file in files if file.is_relative_to(_STORAGE.parent)]
    return bool(ours) and ours[-1].parent == _STORAGE and _STORAGE / "checkpoint.py" not in ours
