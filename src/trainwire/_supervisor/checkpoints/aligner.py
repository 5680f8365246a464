"""Lines up the ranks' reports, and knows when every share of a checkpoint is in."""

from __future__ import annotations

from collections import deque
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

from trainwire._protocol.events import Reported
from trainwire._storage.files import Manifest

# How far ranks may run apart and still have their metrics lined up. Checkpoints always are.
_MAX_LEAD = 10_000


@dataclass(slots=True)
class Row:
    """The nth report of each rank."""

    index: int
    reports: dict[int, Reported] = field(default_factory=dict)
    shares: dict[int, Manifest | None] = field(default_factory=dict)  # None: on its way
    in_place: dict[int, str] = field(default_factory=dict)  # by rank: the name under which the user has stored it
    name: str | None = None
    is_spoiled: bool = False

    @property
    def metrics(self) -> dict[str, Any]:
        return self.reports[min(self.reports)].metrics

    @property
    def validation(self) -> str:
        return next(filter(None, (self.reports[rank].validation for rank in sorted(self.reports))), "")


class ReportAligner:
    def __init__(self, world_size: int) -> None:
        self.made = dict.fromkeys(range(world_size), 0)  # by running rank: how many reports
        self.checkpoints: dict[int, Row] = {}  # that are not whole yet
        self._rows: dict[int, Row] = {}
        self._order: deque[int] = deque()
        self._opened = 0

    def add(self, rank: int, report: Reported) -> None:
        """Raises ValueError if ranks give one checkpoint different names."""
        index = report.index
        if rank in self.made:
            self.made[rank] = index + 1
        if index >= self._opened:
            self._opened = index + 1
            self._rows[index] = Row(index)
            self._order.append(index)
        row = self._rows.get(index) or self.checkpoints.get(index) or Row(index)
        row.reports[rank] = report
        if report.has_checkpoint:
            self.checkpoints[index] = row
            row.shares[rank] = None
            row.name = row.name or report.checkpoint_name
            if report.checkpoint_name not in (None, row.name):
                raise ValueError(
                    "Ranks gave one checkpoint two values of checkpoint_dir_name: "
                    f"{row.name!r} and {report.checkpoint_name!r}."
                )

    def receive(self, rank: int, index: int, manifest: Manifest | None, in_place: str = "") -> None:
        """None: that share is lost, and the checkpoint with it."""
        if row := self.checkpoints.get(index):
            row.shares[rank] = manifest or {}
            row.is_spoiled |= manifest is None
            if in_place:
                row.in_place[rank] = in_place

    def finish(self, rank: int) -> None:
        """A rank that has returned will add to no checkpoint."""
        self.made.pop(rank, None)

    def take_whole(self) -> list[Row]:
        """In order, but for rows that had run too far ahead."""
        passed = min(self.made.values(), default=self._opened)
        unfinished = (index for index, row in self.checkpoints.items() if None in row.shares.values())
        passed = min(passed, min(unfinished, default=passed))
        whole = [self.checkpoints.pop(i) for i in sorted(self.checkpoints) if i < passed and i not in self._rows]
        while self._order and (self._order[0] < passed or len(self._order) > _MAX_LEAD):
            row = self._rows.pop(self._order.popleft())
            if row.index < passed:
                self.checkpoints.pop(row.index, None)
            if row.index not in self.checkpoints:
                whole.append(row)
        return whole

    def is_one_behind(self, failed: Set[int | None]) -> bool:
        """Whether a running rank has yet to make the last report of those that failed."""
        theirs = min((made for rank, made in self.made.items() if rank in failed), default=0)
        return any(made == theirs - 1 for rank, made in self.made.items() if rank not in failed)

    def can_complete_without(self, failed: Set[int | None]) -> bool:
        """Whether some checkpoint waits only for ranks that are still running."""
        ranks = [rank for rank in failed if rank is not None]
        return any(
            all(self.made.get(rank, index + 1) > index and row.shares.get(rank, {}) is not None for rank in ranks)
            for index, row in self.checkpoints.items()
        )
