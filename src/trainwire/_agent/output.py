"""Reads what processes print: whole lines, the passing states of progress bars, and a command's last errors."""

from __future__ import annotations

import codecs
import re
import threading
from collections import deque
from typing import IO

from trainwire._agent.protocol.events import Event, Output, Stream
from trainwire._net.explain.words import printable

MAX_LINE = 1 << 20
_CURSOR_UP = "\x1b[A"
_BREAKS = re.compile(r"(\n|\r|\x1b\[A)")


class LineSplitter:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
        self._line = ""
        self._returned = False  # a carriage return came, so the next text starts the line again
        self._is_bar = False
        self._climbed = 0  # nested bars move down by newlines, and then up again

    def feed(self, data: bytes) -> list[Event]:
        """Empty data means the end of the stream."""
        outputs: list[Event] = []
        for token in filter(None, _BREAKS.split(self._decoder.decode(data, final=not data))):
            if token == "\r":
                self._returned = self._is_bar = True
            elif token == _CURSOR_UP:
                self._climbed += 1
                self._take()
            elif token == "\n":
                if self._climbed and not self._line:
                    self._climbed -= 1
                else:
                    outputs.append(self._output(self._take(), False))
            else:
                self._line = token if self._returned else self._line + token
                self._returned = False
        if len(self._line) > MAX_LINE or (not data and self._line.strip()):
            outputs.append(self._output(self._take(), False))
        elif self._is_bar:
            outputs.append(self._output(self._line.rstrip(), True))
        return outputs

    def _output(self, line: str, transient: bool) -> Output:
        if line.isascii():
            return Output(self._stream, line, transient)
        raw = line.encode(errors="surrogateescape")
        text = raw.decode(errors="replace")
        return Output(self._stream, text, transient, b"" if text == line else raw)

    def _take(self) -> str:
        line, self._line, self._returned, self._is_bar = self._line, "", False, False
        return line


class LastErrors:
    """The last lines that a command has written to its standard error."""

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
