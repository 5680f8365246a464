"""Writes to a terminal: in colour where that is wanted, and with a few lines kept below all that is printed."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TextIO

from trainwire import _printing
from trainwire._run.view.words import inert

_COLOUR = re.compile(r"(\x1b\[[0-9;:]*m)")
_PLAIN = "\x1b[0m"
_ERASE_BELOW = "\x1b[J"
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"
_PIPE_S = 0.25  # for a reader such as `tee` to print what it was sent
_STATES = {"running": "36", "finished": "32", "failed": "31", "dead": "31"}


class Footer:
    """The cursor rests above the lines. So output that bypasses `sys.stdout` may cover them, but is never erased."""

    def __init__(self) -> None:
        self._terminal = sys.stderr
        self._drawn: list[str] = []
        self._in_mid_line = False
        self._hidden_until = 0.0
        self._redirections = contextlib.ExitStack()
        if is_terminal(sys.stdout) or _is_pipe(sys.stdout):
            give_way = self._give_way if is_terminal(sys.stdout) else self._give_way_to_reader
            self._redirections.enter_context(contextlib.redirect_stdout(_Watched(sys.stdout, give_way)))
        self._redirections.enter_context(contextlib.redirect_stderr(_Watched(sys.stderr, self._give_way)))

    @property
    def is_drawn(self) -> bool:
        return bool(self._drawn)

    def room(self) -> tuple[int, int]:
        """Columns and lines."""
        columns = lines = 0
        with contextlib.suppress(OSError, ValueError):
            columns, lines = os.get_terminal_size(self._terminal.fileno())
        return (columns or 80) - 1, max((lines or 24) - 2, 0)

    def draw(self, lines: list[str]) -> None:
        if lines == self._drawn or self._in_mid_line or time.monotonic() < self._hidden_until:
            return
        if lines and _printing.is_waiting(self._terminal):  # they would be out of date by then
            return
        if _is_in_background(self._terminal):  # erasing would take the shell's prompt
            self._drawn = []
            return
        # Wide characters make a line longer than it counts, and one that wrapped would spoil the way back up.
        body = "".join(f"\n{line}" for line in lines)
        _put(self._terminal, _ERASE_BELOW + (f"{_WRAP_OFF}{body}{_WRAP_ON}\r\x1b[{len(lines)}A" if lines else ""))
        self._drawn = lines

    def note_line_end(self) -> None:
        self._in_mid_line = False

    def close(self) -> None:
        self.draw([])
        self._redirections.close()

    def _give_way(self, text: str) -> None:
        if text:
            self.draw([])
            self._in_mid_line = not text.endswith("\n")

    def _give_way_to_reader(self, text: str) -> None:
        if text:
            self.draw([])
            self._hidden_until = time.monotonic() + _PIPE_S


def _is_pipe(stream: TextIO) -> bool:
    try:
        return stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)
    except (OSError, ValueError, AttributeError):
        return False


def _is_in_background(terminal: TextIO) -> bool:
    try:
        return os.tcgetpgrp(terminal.fileno()) != os.getpgrp()
    except (OSError, ValueError):  # not this session's terminal
        return False


class _Watched:
    def __init__(self, stream: TextIO, before_write: Callable[[str], None]) -> None:
        self._stream = stream
        self._before_write = before_write

    def write(self, text: str) -> int:
        self.put(text)
        return len(text)

    def put(self, text: str | bytes, may_be_left_out: bool = False) -> None:
        self._before_write(text if isinstance(text, str) else "\n")
        _put(self._stream, text, may_be_left_out)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def write(stream: TextIO | None, lines: str, may_be_left_out: bool = False) -> None:
    """On a terminal, the lines may colour themselves and do nothing else. A pipe gets them as they are."""
    is_plain = lines.endswith("\n") and lines[:-1].isprintable()  # most are, and asking costs a system call
    _put(stream, _only_coloured(lines) if not is_plain and is_terminal(stream) else lines, may_be_left_out)


def write_prompt(stream: TextIO | None, text: str) -> None:
    _put(stream, inert(text))


def write_line(stream: TextIO | None, prefix: str, text: str, raw: bytes) -> None:
    """`raw` is the line as it was written, if that was not UTF-8. A pipe or a file gets those very bytes."""
    if raw and hasattr(stream, "buffer") and not is_terminal(stream):
        _put(stream, prefix.encode(errors="replace") + raw + b"\n", may_be_left_out=True)
    else:
        write(stream, f"{prefix}{text}\n", may_be_left_out=True)


def _only_coloured(lines: str) -> str:
    parts = _COLOUR.split(lines.removesuffix("\n"))
    parts[::2] = map(inert, parts[::2])
    return "".join(parts) + _PLAIN * (len(parts) > 1) + "\n"


def _put(stream: TextIO | _Watched | None, text: str | bytes, may_be_left_out: bool = False) -> None:
    if isinstance(stream, _Watched):
        stream.put(text, may_be_left_out)
    else:
        _printing.put(stream, text, may_be_left_out)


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
