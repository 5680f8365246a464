"""Tells the kernel's out-of-memory killer from any other SIGKILL."""

from __future__ import annotations

import re
import time
from collections import deque

from trainwire._net.inventory import read_kernel_file

# A large process takes seconds to die after the kernel has counted the kill.
_LOOK_BACK_S = 10


class OomWatch:
    """The counter covers the host, container limits included, so a neighbour's kill in the same seconds can mislead."""

    def __init__(self) -> None:
        self._counts = deque([_kills()], maxlen=_LOOK_BACK_S)
        self._sampled = time.monotonic()

    def sample(self) -> None:
        if time.monotonic() - self._sampled >= 1:
            self._counts.append(_kills())
            self._sampled = time.monotonic()

    def killed_lately(self) -> bool:
        return _kills() > self._counts[0]


def _kills() -> int:
    match = re.search(r"^oom_kill (\d+)", read_kernel_file("/proc/vmstat"), re.MULTILINE)
    return int(match[1]) if match else 0
