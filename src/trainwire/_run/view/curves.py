"""Metric histories of bounded size, which lose no spike and no NaN.

These classes are stored in the log's summary, so a change to what they hold needs a new `summary.FORMAT`.
"""

from __future__ import annotations

import math

from msgspec import Struct, field

from trainwire._run.storage.metrics import numbers_in
from trainwire._run.view import events
from trainwire._run.view.state import KEPT

MAX_CURVES = 100
_MAX_BUCKETS = 400
_LARGEST = 1e290  # beyond it, sums and ranges would overflow

Number = bool | int | float  # as it was reported


class CurveBucket(Struct, array_like=True):
    first: int
    last: int
    count: int = 0  # of finite values
    total: float = 0.0
    low: Number = math.inf
    high: Number = -math.inf
    non_finite: int = 0

    def absorb(self, later: CurveBucket) -> None:
        self.last = later.last
        self.count += later.count
        self.total += later.total
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        self.non_finite += later.non_finite


class Curve(Struct):
    buckets: list[CurveBucket] = []
    latest: Number = math.nan
    _width: int = 1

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


class Trends(Struct):
    """The latest run's step time and usage, against its seconds."""

    began: float = 0.0
    by_name: dict[str, Curve] = {}
    seconds: int = 0

    def apply(self, event: events.Event) -> None:
        values: dict[str, float | None] = {}
        if isinstance(event, events.Steps) and event.step_s:
            values = {"Step time, ms": 1000 * event.step_s}
        elif isinstance(event, events.UsageMeasured):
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
                self.seconds = max(self.seconds, round(event.time - self.began))
                self.by_name.setdefault(name, Curve()).add(self.seconds, round(value, 2))


class Curves(Struct):
    """The lowest reporting rank's numbers, against its count of reports through every run in the log."""

    by_name: dict[str, Curve] = {}
    rank: int | None = None
    reports: int = 0
    restarts: list[int] = []  # how many reports came before each
    has_more: bool = False
    trends: Trends = field(default_factory=Trends)

    def apply(self, event: events.Event) -> None:
        """Any event but a report."""
        if isinstance(event, events.RunStarted):
            self.trends = Trends(event.time)
        self.trends.apply(event)
        if isinstance(event, events.RunStarted | events.AttemptStarted) and self.reports not in (0, *self.restarts):
            self.restarts = [*self.restarts, self.reports][-KEPT:]

    def report(self, event: events.MetricsReported) -> None:
        if self.rank is None or event.rank < self.rank:
            self.by_name, self.rank, self.reports, self.restarts = {}, event.rank, 0, []
        if event.rank != self.rank:
            return
        self.reports += 1
        for name, value in numbers_in(event.metrics).items():
            if curve := self.by_name.get(name):
                curve.add(self.reports, value)
            elif len(self.by_name) < MAX_CURVES:
                self.by_name.setdefault(name, Curve()).add(self.reports, value)
            else:
                self.has_more = True
