"""Shows a run in its driver's terminal: the workers' output, the notices, and how the run stands."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Set
from typing import Any, Protocol

from trainwire import _printing
from trainwire._net.explain.words import count, printable
from trainwire._run.config import check_choice
from trainwire._run.storage.event_log import EventLog
from trainwire._run.view import events, words
from trainwire._run.view.screen import Footer, Palette, is_terminal, write, write_line, write_prompt
from trainwire._run.view.state import RunState

VERBOSITY_VARIABLE = "TRAINWIRE_VERBOSITY"
_MAX_BARS = 8
_REDRAW_EVERY_S = 0.1
# In a pipe or a notebook nothing can be redrawn, so bars and progress appear as a line now and then.
_BAR_EVERY_S = 10.0
_PROGRESS_EVERY_S = 30.0


class WorkerLine(Protocol):
    """As an agent sends it."""

    @property
    def stream(self) -> str: ...
    @property
    def text(self) -> str: ...
    @property
    def transient(self) -> bool: ...
    @property
    def raw(self) -> bytes: ...


class Console:
    """Only `close` waits for the reader."""

    _may_draw = True

    def __init__(self, signals: Set[int] = frozenset()) -> None:
        """`signals` comes to hold those that the driver has caught."""
        _printing.start()
        self._signals = signals
        self._verbosity = os.environ.get(VERBOSITY_VARIABLE) or "normal"
        check_choice(VERBOSITY_VARIABLE + "={!r}", self._verbosity, ("quiet", "normal", "verbose"))
        self._bars: dict[str, str] = {}
        self._bar_printed: dict[str, float] = {}
        self._palette = Palette.of(sys.stderr)
        self._footer = Footer() if self._may_draw and is_terminal(sys.stderr) else None
        self._run: RunState | None = None
        self._shown_at = time.monotonic()
        self._unread: dict[int, dict[str, Any]] = {}  # each rank's latest report
        self._has_news = self._is_prompting = False

    def follow(self, log: EventLog) -> None:
        """Call it before `run_started` is appended."""
        log.listeners.append(self._hear)

    def notify(self, text: str) -> None:
        if self._verbosity != "quiet":
            _say(text)
            self.refresh()

    def show(self, speaker: str, output: WorkerLine) -> None:
        stream = sys.stdout if output.stream == "stdout" else sys.stderr
        key = f"{speaker} {output.stream}"
        if not output.transient or not output.text:
            self._bars.pop(key, None)
        if not output.transient:
            write_line(stream, f"[{speaker}] ", output.text, output.raw)
        elif output.text and self._footer:
            self._bars[key] = f"[{speaker}] {output.text}"
        elif output.text and time.monotonic() - self._bar_printed.setdefault(key, time.monotonic()) >= _BAR_EVERY_S:
            self._bar_printed[key] = time.monotonic()
            write(stream, f"[{speaker}] {output.text}\n", may_be_left_out=True)

    def prompt(self, speaker: str, text: str | None) -> None:
        """Of a debugger. Its last line stays open, and nothing is drawn, until None says that the user has answered."""
        self._is_prompting = text is not None
        if text is None and not (os.isatty(0) and is_terminal(sys.stdout)):
            write(sys.stdout, "\n")
        elif text is None:
            if self._footer:  # the terminal has echoed the answer
                self._footer.note_line_end()
        else:
            write_prompt(sys.stdout, "\n".join(f"[{speaker}] {line}" for line in text.split("\n")))

    def refresh(self) -> None:
        if self._is_prompting:
            return
        waited = time.monotonic() - self._shown_at
        run = self._run if self._run and self._run.is_live and self._verbosity != "quiet" else None
        if run and waited >= _REDRAW_EVERY_S:
            self._catch_up()
            run.advance(time.time())
        if self._footer and (waited >= _REDRAW_EVERY_S or not self._footer.is_drawn):
            width, height = self._footer.room()
            keys = sorted(self._bars, key=lambda key: (len(key), key))[:_MAX_BARS]
            lines = [words.one_line(self._bars[key], width) for key in keys]
            lines += panel(run, width, self._palette) if run else []
            self._footer.draw(lines[max(len(lines) - height, 0) :])
            self._shown_at += waited
        elif run and not self._footer and self._has_news and waited >= _PROGRESS_EVERY_S:
            _say(progress_line(run))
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
            self._run = RunState.begun(event)
        if not event or not self._run:
            return
        self._run.apply(event)
        self._has_news |= isinstance(event, events.MetricsReported)
        if self._verbosity == "quiet":
            _say(words.inert(alarm(event)))
        elif self._verbosity == "verbose":
            _say(words.one_line(detail(self._run, event)), may_be_left_out=isinstance(event, events.MetricsReported))
        if isinstance(event, events.PhaseEntered):  # nothing else redraws while the driver waits for hosts
            self._shown_at -= _REDRAW_EVERY_S
            self.refresh()
        if isinstance(event, events.RunEnded) and event.status == "finished":
            self.notify(last_line(self._run))
        elif isinstance(event, events.RunEnded) and self._run.wrong and event.status != "failed":
            self.notify(findings_line(self._run))


class BystanderConsole(Console):
    """Beside a job that has the terminal to itself. It says the notices, whatever the verbosity, and draws nothing."""

    _may_draw = False

    def notify(self, text: str) -> None:
        _say(printable(text))

    def repeat_findings(self, log: EventLog) -> None:
        """As the last line of each run in the log."""
        headlines: list[str] = []

        def hear(record: dict[str, Any]) -> None:
            if record["event"] == "wrong":
                headlines.append(record["text"].partition("\n")[0])
            elif record["event"] == "run_ended" and headlines:
                self.notify(" ".join(headlines))
                headlines.clear()

        log.listeners.append(hear)


def _say(text: str, may_be_left_out: bool = False) -> None:
    if text:
        write(sys.stderr, f"trainwire: {text}\n", may_be_left_out)


def panel(run: RunState, width: int, palette: Palette) -> list[str]:
    state = words.one_line(words.activity(run), width)
    rest = f"  {words.duration(run.seconds)}, {words.size_of_run(run)}, {words.progress(run)}"
    lines = [palette.state(run.state, state) + words.one_line(rest, width - len(state))]
    if run.leader and run.leader.metrics:
        lines.append(words.one_line(f"  {words.metrics(run.leader.metrics, 12)}", width))
    if run.steps and not run.stuck:
        lines.append(palette.faint(words.one_line(f"  {words.step(run.steps)}", width)))
    if saved := run.last_checkpoint:
        lines.append(palette.faint(words.one_line(f"  {words.checkpoint(saved)}, {words.ago(saved.time)}", width)))
    lines += [palette.warning(words.one_line(f"  {finding.headline}", width)) for finding in run.wrong[:2]]
    if run.incidents:
        last = run.last_failure or run.incidents[-1]
        text = f"  {count(run.attempt.number, 'restart')}, {words.recovery(run, last)}: {last.summary}"
        lines.append(palette.warning(words.one_line(text, width)))
    return lines


def progress_line(run: RunState) -> str:
    """The panel, for where nothing can be redrawn."""
    parts = [words.duration(run.seconds), words.progress(run), words.metrics(run.leader.metrics) if run.leader else ""]
    parts += [run.last_checkpoint.name] if run.last_checkpoint else []
    parts += [count(run.attempt.number, "restart")] if run.attempt.number else []
    return words.one_line(", ".join(filter(None, parts)))


def last_line(run: RunState) -> str:
    """Of a run that has finished. An upper bound on goodput says little unless there was a restart."""
    line = f"finished in {progress_line(run) if run.leader else words.duration(run.seconds)}"
    line += f"; goodput {words.goodput(run)}" if run.goodput.is_exact or run.attempt.number else ""
    return f"{line}. {findings_line(run)}" if run.wrong else line


def findings_line(run: RunState) -> str:
    return words.inert(" ".join(finding.headline for finding in run.wrong))


def detail(run: RunState, event: events.Event) -> str:
    """What verbose output adds for an event that has been applied, if anything."""
    match event:
        case events.PhaseEntered():
            return f"{words.activity(run)}, after {words.duration(run.seconds)}"
        case events.WorkerPlaced():
            place = ", ".join(filter(None, [event.host, *event.addresses, event.device]))
            return f"rank {event.rank} is on {place}"
        case events.MetricsReported() if run.leader and event.rank == run.leader.rank:
            return f"rank {event.rank} reported {words.metrics(event.metrics, 50)}"
        case events.CheckpointStored():
            return f"saved {words.checkpoint(event)}"
        case events.CheckpointRemoved():
            return f"removed {event.name} ({event.reason})"
    return ""


def alarm(event: events.Event) -> str:
    """What even quiet output says of an event, if anything."""
    match event:
        case events.FailureNoted():
            return event.summary
        case events.Stall() | events.Straggler() | events.Slow() | events.Wrong() | events.Stuck() | events.Unstuck():
            return event.text
        case events.NoticeGiven() if event.is_warning:
            return event.text
    return ""
