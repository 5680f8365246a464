"""Says where a job that uses `Progress` goes on, and what the fault has cost."""

from __future__ import annotations

import time
from typing import Any

from trainwire._net.explain.words import count
from trainwire._protocol.events import Resumed

_SOURCES = {"memory": "a surviving rank's memory", "snapshot": "a snapshot in memory", "checkpoint": "a checkpoint"}


class Resumptions:
    def __init__(self) -> None:
        self._first_at: float | None = None  # when the run began its first step

    def log_fields(self, resumed: Resumed) -> dict[str, Any]:
        steps, seconds, text = resumed.steps_lost, resumed.seconds_lost, ""
        if resumed.source != "start":
            text = f"resumed at step {resumed.step} from {_SOURCES[resumed.source]}"
        elif self._first_at is not None:
            text, seconds = "starting again at step 0, since no state is left", time.monotonic() - self._first_at
        elif resumed.snapshot_every:
            text = (
                f"no other rank has a copy of the state, so it gets a snapshot every "
                f"{count(resumed.snapshot_every, 'step')}; a fault costs the steps since the last one that is whole"
            )
        if seconds:
            lost = "" if steps is None else f" and {count(steps, 'step')}"
            text += f"; the fault cost {seconds:.1f} s{lost}"
        self._first_at = self._first_at or time.monotonic()
        fields = {"step": resumed.step, "source": resumed.source, "steps_lost": steps, "seconds_lost": seconds}
        return fields | {"text": text} if text else fields
