"""Finds a GPU that is slower than the others, from the times that CUDA events have given."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from trainwire._agent.protocol.events import TimeUse

_SLOWER = 1.2
_WORDS = {"forward": "forward passes", "update": "update"}


class SlowGpu(NamedTuple):
    rank: int
    loss: float  # of the time
    text: str


def idle_share(use: TimeUse) -> float | None:
    """Between a step's parts, where the GPU waits for Python or for data."""
    return use.gpu_s.get("idle", 0.0) / timed if (timed := sum(use.gpu_s.values())) else None


def find_slow_gpu(uses: Sequence[TimeUse]) -> SlowGpu | None:
    """By a part of the step that has no collective in it, since in all others the ranks wait for the slowest."""
    part = next((name for name in _WORDS if all(use.gpu_s.get(name) and use.steps for use in uses)), None)
    if part is None or len(uses) < 2:
        return None
    times = [use.gpu_s[part] / use.steps for use in uses]
    worst, usual = times.index(max(times)), statistics.median_low(times)
    if times[worst] < _SLOWER * usual:
        return None
    idle = [idle_share(use) or 0.0 for use in uses]
    excess = (times[worst] - usual) * uses[worst].steps / sum(uses[worst].gpu_s.values())
    if max(idle) - idle[worst] > excess / 2:  # it waits for a rank that begins late, as in SyncBatchNorm
        return None
    text = f"its GPU takes {times[worst] * 1000:.3g} ms for a step's {_WORDS[part]}, and others {usual * 1000:.3g} ms."
    return SlowGpu(worst, (1 - usual / times[worst]) * (1 - idle[worst]), text)
