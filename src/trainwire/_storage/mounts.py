"""Finds out by trial what a folder's file system can do. A mounted bucket can do less than a disk."""

from __future__ import annotations

import errno
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

_Operations = dict[str, Callable[[], object]]
_ADVICE = (
    "If it is a mounted bucket, give the bucket itself, as s3://BUCKET/PATH or gs://BUCKET/PATH, "
    "or mount it with Mountpoint's --allow-overwrite and --allow-delete"
)


def missing_operation(folder: Path) -> str:
    """The first thing that a run does in its directory and that fails in `folder`, in words; empty if none does.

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
