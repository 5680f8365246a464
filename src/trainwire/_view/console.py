"""Shows a run in the terminal."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Set
from typing import Any

from trainwire import _printing
from trainwire._config import check_choice
from trainwire._protocol.events import Output
from trainwire._storage.event_log import EventLog
from trainwire._view import events, live, words
from trainwire._view.colour import Palette, is_terminal
from trainwire._view.screen import Footer, write, write_line
from trainwire._view.state import RunState

VERBOSITY_VARIABLE = "TRAINWIRE_VERBOSITY"

_MAX_BARS = 8
_REDRAW_EVERY_S = 0.1
# In a pipe or a notebook nothing can be redrawn, so bars and progress appear as a line now and then.
_BAR_EVERY_S = 10.0
_PROGRESS_EVERY_S = 30.0


class Console:
    """Only `close` waits for the reader."""

    def __init__(self, signals: Set[int] = frozenset()) -> None:
        """`signals` comes to hold those that the driver has caught."""
        _printing.start()
        self._signals = signals
        self._verbosity = os.environ.get(VERBOSITY_VARIABLE) or "normal"
        check_choice(VERBOSITY_VARIABLE + "={!r}", self._verbosity, ("quiet", "normal", "verbose"))
        self._bars: dict[str, str] = {}
        self._bar_printed: dict[str, float] = {}
        self._palette = Palette.of(sys.stderr)
        self._footer = Footer() if is_terminal(sys.stderr) else None
        self._run: RunState | None = None
        self._shown_at = time.monotonic()
        self._unread: dict[int, dict[str, Any]] = {}  # each rank's latest report
        self._has_news = False

    def follow(self, log: EventLog) -> None:
        """Call it before `run_started` is appended."""
        log.listeners.append(self._hear)

    def notify(self, text: str) -> None:
        if self._verbosity != "quiet":
            _say(text)
            self.refresh()

    def show(self, speaker: str, output: Output) -> None:
        line = f"[{speaker}] {output.text}"
        stream = sys.stdout if output.stream == "stdout" else sys.stderr
        key = f"{speaker} {output.stream}"
        if not output.transient or not output.text:
            self._bars.pop(key, None)
        if not output.transient:
            write_line(stream, f"[{speaker}] ", output.text, output.raw)
        elif output.text and self._footer:
            self._bars[key] = line
        elif output.text and time.monotonic() - self._bar_printed.setdefault(key, time.monotonic()) >= _BAR_EVERY_S:
            self._bar_printed[key] = time.monotonic()
            write(stream, line + "\n", may_be_left_out=True)

    def refresh(self) -> None:
        waited = time.monotonic() - self._shown_at
        run = self._run if self._run and self._run.is_live and self._verbosity != "quiet" else None
        if run and waited >= _REDRAW_EVERY_S:
            self._catch_up()
            run.advance(time.time())
        if self._footer and (waited >= _REDRAW_EVERY_S or not self._footer.is_drawn):
            width, height = self._footer.room()
            keys = sorted(self._bars, key=lambda key: (len(key), key))[:_MAX_BARS]
            lines = [words.one_line(self._bars[key], width) for key in keys]
            lines += live.panel(run, width, self._palette) if run else []
            self._footer.draw(lines[max(len(lines) - height, 0) :])
            self._shown_at += waited
        elif run and not self._footer and self._has_news and waited >= _PROGRESS_EVERY_S:
            _say(live.progress_line(run))
            self._shown_at, self._has_news = self._shown_at + waited, False

    def close(self) -> None:
        if self._footer:
            self._footer.close()
        is_interrupted = isinstance(sys.exc_info()[1], KeyboardInterrupt)
        _printing.flush(lambda: is_interrupted or self._signals)

    def _hear(self, record: dict[str, Any]) -> None:
        if record["event"] == "report" and self._verbosity != "verbose":
            self._unread[record["rank"]] = record  # most are replaced before anybody looks
        elif record["event"] != "output":
            self._catch_up()
            self._apply(record)

    def _catch_up(self) -> None:
        while self._unread:
            self._apply(self._unread.popitem()[1])

    def _apply(self, record: dict[str, Any]) -> None:
        event = None
        with contextlib.suppress(ValueError):  # a view must not end the training
            event = events.parse(record)
        if isinstance(event, events.RunStarted):
            self._run = RunState(event)
        if not event or not self._run:
            return
        self._run.apply(event)
        self._has_news |= isinstance(event, events.Report)
        if self._verbosity == "quiet":
            _say(words.inert(live.alarm(event)))
        elif self._verbosity == "verbose":
            _say(words.one_line(live.detail(self._run, event)), may_be_left_out=isinstance(event, events.Report))
        if isinstance(event, events.Phase):  # nothing else redraws while the driver waits for hosts
            self._shown_at -= _REDRAW_EVERY_S
            self.refresh()
        if isinstance(event, events.RunEnded) and event.status == "finished":
            self.notify(live.last_line(self._run))


def _say(text: str, may_be_left_out: bool = False) -> None:
    if text:
        write(sys.stderr, f"trainwire: {text}\n", may_be_left_out)
