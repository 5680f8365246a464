"""A link's speed, from how many bytes of a stream had arrived at which times.

The mean over a short stream is wrong both ways. It is too low if either end waited for a CPU, and too high if a
shaper let a burst through. Both touch only a few moments, so the speed is the median over short windows.
"""

from __future__ import annotations

import statistics

_WINDOWS = 12
_STALLED_STREAM_S = 0.25


class SpeedMeter:
    def __init__(self, seconds: float, now: float, arrived: int) -> None:
        """`seconds`: how long to time a stream that nothing holds up. What has `arrived` so far does not count."""
        self._seconds = seconds
        self._first = self._window_start = self._last = (now, arrived)
        self._rates: list[float] = []

    @property
    def is_done(self) -> bool:
        """A stall lengthens only one window, so a stream on a busy host runs longer."""
        elapsed = self._last[0] - self._first[0]
        return len(self._rates) >= _WINDOWS or elapsed >= max(self._seconds, _STALLED_STREAM_S)

    @property
    def mbit(self) -> float:
        if len(self._rates) >= _WINDOWS:
            return statistics.median(self._rates)
        # It stood still for most of the time, as on a link that loses packets, so the stalls count.
        return _mbit(self._last[1] - self._first[1], max(self._last[0] - self._first[0], self._seconds))

    def add(self, now: float, arrived: int) -> None:
        self._last = (now, arrived)
        since, before = self._window_start
        if now - since >= self._seconds / _WINDOWS:
            self._rates.append(_mbit(arrived - before, now - since))
            self._window_start = self._last


def _mbit(size: int, seconds: float) -> float:
    return size * 8 / 1e6 / seconds
