"""Shows a run in the terminal."""

from __future__ import annotations

import contextlib
import shutil
import sys
import time
from typing import TextIO

from trainwire._worker.events import Output

_MAX_BARS = 8
# In a pipe or a notebook a bar cannot be redrawn, so it appears as a line now and then.
_BAR_EVERY_S = 10.0


class Console:
    def __init__(self) -> None:
        self._bars: dict[str, str] = {}
        self._bar_printed: dict[str, float] = {}
        self._drawn = 0
        self._can_redraw = bool(sys.stderr and sys.stderr.isatty())

    def notify(self, text: str) -> None:
        self._print(sys.stderr, f"trainwire: {text}")
        self.refresh()

    def show(self, speaker: str, output: Output) -> None:
        line = f"[{speaker}] {output.text}"
        stream = sys.stdout if output.stream == "stdout" else sys.stderr
        key = f"{speaker} {output.stream}"
        if not output.transient or not output.text:
            self._bars.pop(key, None)
        if not output.transient:
            self._print(stream, line)
        elif output.text and self._can_redraw:
            self._bars[key] = line
        elif output.text and time.monotonic() - self._bar_printed.setdefault(key, time.monotonic()) >= _BAR_EVERY_S:
            self._bar_printed[key] = time.monotonic()
            self._print(stream, line)

    def refresh(self) -> None:
        """Draws the live bars below all that has been printed."""
        self._erase_bars()
        width = shutil.get_terminal_size().columns - 1
        keys = sorted(self._bars, key=lambda key: (len(key), key))[:_MAX_BARS]
        _write(sys.stderr, "".join(self._bars[key][:width] + "\n" for key in keys))
        self._drawn = len(keys)

    def close(self) -> None:
        self._bars.clear()
        self.refresh()

    def _print(self, stream: TextIO, line: str) -> None:
        self._erase_bars()
        _write(stream, line + "\n")

    def _erase_bars(self) -> None:
        if self._drawn:
            _write(sys.stderr, f"\x1b[{self._drawn}A\x1b[J")
            self._drawn = 0


def _write(stream: TextIO | None, text: str) -> None:
    # A reader that has gone, as with `| head`, or an ASCII terminal must not end the training.
    with contextlib.suppress(OSError):
        if stream:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "replace").decode(encoding))
            stream.flush()
