"""Checks of the paths that users give."""

from __future__ import annotations

import os
from pathlib import Path


def local_path(path: str | os.PathLike[str], argument: str) -> Path:
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        raise ValueError(f"{argument}: {text.partition('://')[0]}:// storage is not supported; give a folder.")
    return Path(os.path.abspath(os.path.expanduser(text)))
