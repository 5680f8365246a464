"""Colour in the terminal, where it is wanted."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TextIO

_STATES = {"running": "36", "finished": "32", "failed": "31", "dead": "31"}


def is_terminal(stream: TextIO | None) -> bool:
    try:
        return bool(stream and stream.isatty()) and os.environ.get("TERM") != "dumb"
    except (ValueError, AttributeError):  # closed, or a bare stand-in such as a logging tee
        return False


@dataclass(frozen=True)
class Palette:
    enabled: bool = False

    @classmethod
    def of(cls, stream: TextIO | None) -> Palette:
        return cls(is_terminal(stream) and not os.environ.get("NO_COLOR"))

    def state(self, state: str, text: str) -> str:
        return self._paint(f"1;{_STATES.get(state, '33')}", text)

    def warning(self, text: str) -> str:
        return self._paint("33", text)

    def faint(self, text: str) -> str:
        return self._paint("2", text)

    def _paint(self, code: str, text: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self.enabled else text
