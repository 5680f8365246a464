"""The file behind `--html`."""

from __future__ import annotations

import os
from pathlib import Path

from trainwire._cli.common import notify


def check_page_path(path: Path | None) -> None:
    """Before the work, so that a mistake costs nothing, and so that no log or report is overwritten."""
    if path is None:
        return
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise ValueError(f"--html: {path} is a folder, or lies in none that exists")
    if os.path.isfile(path) and path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--html: {path} exists and is not named .html, so it stays as it is")


def write_page(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise ValueError(f"--html: cannot write {path}: {error.strerror}") from None
    notify(f"wrote {path}")
