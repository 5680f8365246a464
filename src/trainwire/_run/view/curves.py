"""Metric histories of bounded size, which lose no spike and no NaN."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from dataclasses import dataclass

from trainwire._run.storage.metrics import numbers_in
from trainwire._run.view import events
from trainwire._run.view.state import KEPT

MAX_CURVES = 100
_MAX_BUCKETS = 400
_LARGEST = 1e290  # beyond it, sums and ranges would overflow


@dataclass(slots=True)
class CurveBucket:
    first: int
    last: int
    count: int = 0  # of finite values
    total: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    non_finite: int = 0

    def absorb(self, later: CurveBucket) -> None:
        self.last = later.last
        self.count += later.count
        self.total += later.total
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        self.non_finite += later.non_finite


class Curve:
    def __init__(self) -> None:
        self.buckets: list[CurveBucket] = []
        self.latest = math.nan
        self._width = 1

    @property
    def low(self) -> float:
        return min(bucket.low for bucket in self.buckets)

    @property
    def high(self) -> float:
        return max(bucket.high for bucket in self.buckets)

    @property
    def non_finite(self) -> int:
        return sum(bucket.non_finite for bucket in self.buckets)

    def add(self, position: int, value: float) -> None:
        if not self.buckets or self.buckets[-1].first // self._width != position // self._width:
            while len(self.buckets) >= _MAX_BUCKETS:
                self._widen()
            self.buckets.append(CurveBucket(position, position))
        bucket = self.buckets[-1]
        bucket.last, self.latest = position, value
        if -_LARGEST < value < _LARGEST:
            bucket.count += 1
            bucket.total += value
            if value < bucket.low:
                bucket.low = value
            if value > bucket.high:
                bucket.high = value
        else:
            bucket.non_finite += 1

    def _widen(self) -> None:
        self._width *= 2
        merged = self.buckets[:1]
        for bucket in self.buckets[1:]:
            if bucket.first // self._width == merged[-1].first // self._width:
                merged[-1].absorb(bucket)
            else:
                merged.append(bucket)
        self.buckets = merged


class Trends:
    """The latest run's step time and usage, against its seconds."""

    def __init__(self, began: float = 0.0) -> None:
        self.by_name: dict[str, Curve] = defaultdict(Curve)
        self.seconds = 0
        self._began = began

    def apply(self, event: events.Event) -> None:
        values: dict[str, float | None] = {}
        if isinstance(event, events.Steps) and event.step_s:
            values = {"Step time, ms": 1000 * event.step_s}
        elif isinstance(event, events.Usage):
            total = event.all
            values = {
                "CPUs busy, %": 100 * total.cpu_share,
                "Memory of the fullest host, %": 100 * total.memory_share,
                "Sent by all hosts, Mbit/s": total.sent * 8e-6,
                "GPUs busy, %": None if total.gpus_busy is None else 100 * total.gpus_busy,
                "Memory of the fullest GPU, %": 100 * total.gpu_memory_share if total.gpu_memory_limit else None,
            }
        for name, value in values.items():
            if value is not None:
                self.seconds = max(self.seconds, round(event.time - self._began))
                self.by_name[name].add(self.seconds, round(value, 2))


class Curves:
    """The lowest reporting rank's numbers, against its count of reports through every run in the log."""

    def __init__(self) -> None:
        self.by_name: dict[str, Curve] = {}
        self.rank: int | None = None
        self.reports = 0
        self.restarts: deque[int] = deque(maxlen=KEPT)  # how many reports came before each
        self.has_more = False
        self.trends = Trends()

    def apply(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self.trends = Trends(event.time)
        elif not isinstance(event, events.Report):
            self.trends.apply(event)
        if isinstance(event, events.Report):
            if self.rank is None or event.rank < self.rank:
                self.by_name, self.rank, self.reports = {}, event.rank, 0
                self.restarts.clear()
            if event.rank == self.rank:
                self._add(event)
        elif isinstance(event, events.RunStarted | events.AttemptStarted) and self.reports not in (0, *self.restarts):
            self.restarts.append(self.reports)

    def _add(self, event: events.Report) -> None:
        self.reports += 1
        for name, value in numbers_in(event.metrics).items():
            if name not in self.by_name:
                if len(self.by_name) == MAX_CURVES:
                    self.has_more = True
                    continue
                self.by_name[name] = Curve()
            self.by_name[name].add(self.reports, value)
