"""The last lines that a command has written to its standard error."""

from __future__ import annotations

import threading
from collections import deque
from typing import IO

from trainwire._net.explain.words import printable


class LastErrors:
    def __init__(self, stream: IO[bytes], count: int) -> None:
        self.lines: deque[str] = deque(maxlen=count)
        self._reader = threading.Thread(target=self._read, args=(stream,), name="trainwire-stderr", daemon=True)
        self._reader.start()

    def reason_for_end(self, separator: str) -> str:
        self._reader.join(1)
        return separator.join(self.lines) or "the connection was closed, with no reason given."

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                if text := printable(line.decode(errors="replace").strip())[:300]:
                    self.lines.append(text)
