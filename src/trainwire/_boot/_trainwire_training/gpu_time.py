"""Times the parts of a step on the GPU itself, with CUDA events. Python's stack shows only when work was queued.

All calls are made in the main thread: asking about an event from another would break the capture of a CUDA graph.
"""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

_MOST_UNREAD = 4096


class GpuTimer:
    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._marks: deque[tuple[str, Any, int]] = deque(maxlen=_MOST_UNREAD)  # the part that begins, and the device
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._knows_when_work_begins = False

    def begin(self, part: str) -> None:
        """One of `forward`, `backward`, `update`, `other` and `idle`. It lasts until the next begins."""
        self._knows_when_work_begins |= part in ("forward", "other")
        if not (self._knows_when_work_begins and self._cuda.is_initialized()):
            return
        event = self._cuda.Event(enable_timing=True)
        event.record()
        marks = self._marks
        marks.append((part, event, self._cuda.current_device()))
        while len(marks) > 1 and marks[0][1].query() and marks[1][1].query():
            earlier, began, device = marks.popleft()
            if device == marks[0][2]:
                self._seconds[earlier] += max(began.elapsed_time(marks[0][1]), 0) / 1000

    def take(self) -> dict[str, float]:
        """The seconds of each part since the last call. Any thread may ask."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return dict(seconds)
