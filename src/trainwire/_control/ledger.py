"""Keeps track of reports, and knows when every rank's share of a checkpoint is in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from trainwire._worker.events import Reported

# How far rank 0 may run ahead and still lend its metrics to another rank's checkpoint.
_MAX_LEAD = 10_000


@dataclass
class PendingCheckpoint:
    report: int
    metrics: dict[str, Any]
    name: str | None
    ranks: list[int] = field(default_factory=list)


class Ledger:
    def __init__(self, world_size: int) -> None:
        self.last_metrics: dict[str, Any] | None = None
        self.pending: dict[int, PendingCheckpoint] = {}
        self._made = dict.fromkeys(range(world_size), 0)  # by running rank: how many reports
        self._recent: dict[int, dict[str, Any]] = {}  # rank 0's metrics, by report

    def add(self, rank: int, report: Reported) -> None:
        """Raises ValueError if ranks give one checkpoint different names."""
        if rank in self._made:
            self._made[rank] = report.index + 1
        if rank == 0:
            self.last_metrics = self._recent[report.index] = report.metrics
            self._recent.pop(report.index - _MAX_LEAD, None)
        if report.has_checkpoint:
            fresh = PendingCheckpoint(report.index, report.metrics, report.checkpoint_name)
            checkpoint = self.pending.setdefault(report.index, fresh)
            checkpoint.ranks.append(rank)
            checkpoint.name = checkpoint.name or report.checkpoint_name
            if report.checkpoint_name not in (None, checkpoint.name):
                raise ValueError(
                    f"Ranks gave one checkpoint two values of checkpoint_dir_name: "
                    f"{checkpoint.name!r} and {report.checkpoint_name!r}."
                )
        if report.index in self.pending and report.index in self._recent:
            self.pending[report.index].metrics = self._recent[report.index]

    def finish(self, rank: int) -> None:
        """A rank that has returned will add to no checkpoint."""
        self._made.pop(rank, None)

    def take_whole(self) -> list[PendingCheckpoint]:
        if not self.pending:
            return []
        passed = min(self._made.values(), default=max(self.pending) + 1)
        return [self.pending.pop(index) for index in sorted(self.pending) if index < passed]

    def can_complete_without(self, failed: set[int]) -> bool:
        """Whether some checkpoint waits only for ranks that are still running."""
        return any(all(self._made.get(rank, index + 1) > index for rank in failed) for index in self.pending)
