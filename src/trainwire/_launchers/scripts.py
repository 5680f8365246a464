"""Guesses a script's framework from its text, without running it."""

from __future__ import annotations

import re
from pathlib import Path

_LIMIT = 1 << 20
_IMPORTS = re.compile(r"(?:^|;)[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w \t.,]+))", re.MULTILINE)
_FRAMEWORKS = {"torch": "torch", "tensorflow": "tensorflow", "tf_keras": "tensorflow"}


def read_script(path: Path) -> str:
    """Empty for anything but a readable .py file."""
    if path.suffix != ".py":
        return ""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(_LIMIT)
    except OSError:
        return ""


def imported_packages(source: str) -> set[str]:
    imports = [name for package, listed in _IMPORTS.findall(source) for name in (package or listed).split(",")]
    return {re.split(r"[. \t]", name.strip())[0] for name in imports}


def imported_frameworks(source: str) -> set[str]:
    packages = imported_packages(source)
    return {framework for package, framework in _FRAMEWORKS.items() if package in packages}
