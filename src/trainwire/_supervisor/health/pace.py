"""Finds a rank that is steadily slower than the rest."""

from __future__ import annotations

import statistics
from collections import Counter
from dataclasses import dataclass

from trainwire._protocol.events import Heartbeat

WINDOW_S = 12.0
_STEADY_WINDOWS = 2
_MIN_STEPS = 4
_RARELY_WAITS = 0.25
_WAITS_MORE_BY = 0.3
_REPORTS_FEWER = 0.67


@dataclass(frozen=True)
class Straggler:
    rank: int
    evidence: str


class Pace:
    """In lock-step all ranks take equally long. The slow one is the one that the others wait for."""

    def __init__(self) -> None:
        self._samples: Counter[int] = Counter()
        self._waiting: Counter[int] = Counter()
        self._reports: Counter[int] = Counter()
        self._reports_before: Counter[int] = Counter()
        self._advances: Counter[int] = Counter()
        self._collectives: dict[int, int | None] = {}
        self._streak: tuple[int, int] = (-1, 0)
        self._named: set[int] = set()

    def hear_heartbeat(self, rank: int, heartbeat: Heartbeat) -> None:
        self._samples[rank] += heartbeat.samples
        self._waiting[rank] += heartbeat.samples_waiting
        self._advances[rank] += self._collectives.get(rank, heartbeat.collectives) != heartbeat.collectives
        self._collectives[rank] = heartbeat.collectives

    def end_window(self, reports_so_far: Counter[int]) -> Straggler | None:
        """Each rank is named once."""
        self._reports, self._reports_before = reports_so_far - self._reports_before, reports_so_far.copy()
        found = (self._by_waiting() or self._by_reports()) if len(self._samples) > 1 else None
        for counter in (self._samples, self._waiting, self._advances):
            counter.clear()
        self._streak = (found.rank, 1 + self._streak[1] * (self._streak[0] == found.rank)) if found else (-1, 0)
        if not found or self._streak[1] < _STEADY_WINDOWS or found.rank in self._named:
            return None
        self._named.add(found.rank)
        return found

    def _by_waiting(self) -> Straggler | None:
        if min(max(self._advances[rank], self._reports[rank]) for rank in self._samples) < _MIN_STEPS:
            return None  # a pause is no pace
        shares = {rank: self._waiting[rank] / max(1, samples) for rank, samples in self._samples.items()}
        slowest = min(shares, key=shares.__getitem__)
        usual = statistics.median(share for rank, share in shares.items() if rank != slowest)
        if shares[slowest] <= _RARELY_WAITS and usual - shares[slowest] >= _WAITS_MORE_BY:
            return Straggler(
                slowest, f"the others wait for peers {usual:.0%} of the time, and it {shares[slowest]:.0%}"
            )
        return None

    def _by_reports(self) -> Straggler | None:
        slowest = min(self._samples, key=self._reports.__getitem__)
        usual = statistics.median(self._reports[rank] for rank in self._samples if rank != slowest)
        if usual >= 2 * _MIN_STEPS and 0 < self._reports[slowest] <= _REPORTS_FEWER * usual:
            return Straggler(slowest, f"it made {self._reports[slowest]} reports while the others made {usual:g}")
        return None
