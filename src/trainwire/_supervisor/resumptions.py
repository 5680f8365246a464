"""Says where each attempt goes on, and what the fault before it has cost."""

from __future__ import annotations

import time
from typing import Any

from trainwire._agent.protocol.events import Resumed, Stepped
from trainwire._net.explain.words import count

_SOURCES = {
    "memory": "a surviving rank's memory",
    "snapshot": "a snapshot in memory",
    "checkpoint": "a checkpoint",
    "script": "the job's own checkpoint",
}
_KEPT_TIMES = 2000


class Resumptions:
    """`Progress` and the trainers say where they go on. Of any other loop, only its optimizer's steps are seen."""

    def __init__(self) -> None:
        self.has_stepped = False  # in this attempt
        self.had_stepped = False  # in an earlier one
        self._first_at: float | None = None  # when the run began its first step
        self._has_said = False
        self._start: int | None = None  # of this attempt
        self._reached: int | None = None  # the steps that the last attempt with a known start has finished
        self._starts: dict[int, int | None] = {}  # by the weights after an attempt's first step
        self._times: list[tuple[int, float]] = []  # by then, so many steps were done

    def begin_attempt(self) -> None:
        self.had_stepped |= self.has_stepped
        self.has_stepped = self._has_said = False

    def hear_resumed(self, resumed: Resumed) -> dict[str, Any]:
        """Returns the fields of the log's entry."""
        steps, seconds, text = resumed.steps_lost, resumed.seconds_lost, ""
        is_restart = self._first_at is not None and not self._has_said  # and not a later stage
        if resumed.source != "start":
            text = f"resumed at step {resumed.step} from {_SOURCES[resumed.source]}"
        elif is_restart:
            text = "starting again at step 0, since no state is left"
        elif resumed.snapshot_every:
            text = (
                f"no other rank has a copy of the state, so it gets a snapshot every "
                f"{count(resumed.snapshot_every, 'step')}; a fault costs the steps since the last one that is whole"
            )
        if is_restart and resumed.source in ("start", "script"):
            seconds = self._seconds_since(resumed.step)
        elif resumed.source == "start" and self._has_said:
            seconds = 0.0
        if seconds:
            lost = "" if steps is None else f" and {count(steps, 'step')}"
            text += f"; the fault cost {seconds:.1f} s{lost}"
        self._first_at, self._has_said, self._start = self._first_at or time.monotonic(), True, resumed.step
        fields = {"step": resumed.step, "source": resumed.source, "steps_lost": steps, "seconds_lost": seconds}
        return fields | {"text": text} if text else fields

    def hear_stepped(self, stepped: Stepped) -> dict[str, Any] | None:
        """From any rank. Returns the fields of an entry, for the first step of a restart that has said nothing."""
        fields = None
        if not (self.has_stepped or self._has_said):
            known = stepped.first if stepped.first is not None or self.had_stepped else 0
            self._start = self._starts.setdefault(stepped.weights, known) if stepped.first is None else known
            fields = self._of_own_loop() if self.had_stepped else None
        if not self.has_stepped:
            self.has_stepped, self._reached = True, None
            self._times = [entry for entry in self._times if entry[0] <= (self._start or 0)]
        if self._start is not None and self._start + stepped.made > (self._reached or 0):
            self._reached = self._start + stepped.made
            self._times.append((self._reached, time.monotonic()))
            self._times = self._times[::2] if len(self._times) > _KEPT_TIMES else self._times
        return fields

    def _of_own_loop(self) -> dict[str, Any]:
        start, fields = self._start, {"source": "loop"}
        if start is None or self._reached is None:
            return fields
        lost, seconds = max(0, self._reached - start), self._seconds_since(start)
        if lost:
            text = f"the job has started again at step {start}, so at least {count(lost, 'step')} will be made twice"
            return {**fields, "step": start, "steps_lost": lost, "seconds_lost": seconds, "text": text}
        return {**fields, "step": start, "steps_lost": 0, "seconds_lost": None}

    def _seconds_since(self, step: int) -> float:
        """The steps after that one began no later than this long ago."""
        now = time.monotonic()
        first_later = next((then for done, then in self._times if done > step), now)
        return now - (min(self._first_at or now, first_later) if step == 0 else first_later)
