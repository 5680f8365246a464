"""Says at which steps a checkpoint is due. All ranks get the same answers."""

from __future__ import annotations

import numbers
import re
import time
from datetime import timedelta
from typing import Any

from trainwire.torch._progress.team import Team

_DURATION = re.compile(r"(\d+\.?\d*) *(s|sec|second|m|min|minute|h|hr|hour)s?")
_SECONDS = {"s": 1, "m": 60, "h": 3600}


def parse_interval(value: Any) -> int | timedelta | None:
    if value is None or value is False or value == 0:
        return None
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0:
        return int(value)
    if isinstance(value, str) and not value.endswith("ms") and (found := _DURATION.fullmatch(value.strip().lower())):
        value = timedelta(seconds=float(found[1]) * _SECONDS[found[2][0]])
    if isinstance(value, timedelta) and value > timedelta():
        return value
    raise ValueError(
        f'Progress(save_every={value!r}): give a number of steps, a duration such as "30s", "10min" or "2h", or None.'
    )


class Schedule:
    """Clocks differ, so the first rank to reach an agreed step decides whether to save, or when to ask again."""

    def __init__(self, every: int | timedelta | None, team: Team, step: int) -> None:
        self._every = every
        self._team = team
        self._start = (step, time.monotonic())
        self._due = (step // every + 1) * every if isinstance(every, int) else step + 1

    def is_due(self, step: int, saved_at: float) -> bool:
        if self._every is None or step < self._due:
            return False
        if isinstance(self._every, int):
            self._due = (step // self._every + 1) * self._every
            return True
        steps, left_s = step - self._start[0], saved_at + self._every.total_seconds() - time.time()
        half_way = int(left_s * steps / (time.monotonic() - self._start[1]) / 2)
        wait = self._team.decide(f"save/{step}", max(1, min(half_way, steps)) if left_s > 0 else 0)
        self._due = step + max(1, wait)
        return wait == 0
