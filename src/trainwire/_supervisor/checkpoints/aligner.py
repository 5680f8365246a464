"""Lines up the ranks' reports, and knows when every share of a checkpoint is in.

Nothing tells a rank that saves nothing from one that is slow to save. So a checkpoint waits for the ranks that have
given shares before, and for any other only until its heartbeats show that it is at other work. If such a rank gives a
share after all, the checkpoints that were taken without it are opened again.
"""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Collection, Set
from dataclasses import dataclass, field
from typing import Any

from trainwire._agent.protocol.events import Heartbeat, Reported
from trainwire._run.storage.files import Manifest, name_of
from trainwire._run.storage.index import Entry

# How far ranks may run apart and still have their metrics lined up. Checkpoints always are.
_MAX_LEAD = 10_000
_MAX_REOPENED = 100
_HEARTBEATS = 3
_HEARTBEATS_FOR_SHARD = 30


@dataclass(eq=False)
class CheckpointDraft:
    reports: dict[int, Reported] = field(default_factory=dict)  # of the ranks that give a share
    shares: dict[int, Manifest | None] = field(default_factory=dict)  # None: on its way
    in_place: dict[int, str] = field(default_factory=dict)  # by rank: the name under which the user has stored it
    name: str | None = None
    is_spoiled: bool = False
    declined: set[int] = field(default_factory=set)  # they made the same call, without files
    skipped: set[int] = field(default_factory=set)  # they have given a share of a later checkpoint
    absent: set[int] = field(default_factory=set)  # it was taken with no word from them
    heartbeats: Counter[int] = field(default_factory=Counter)
    heartbeats_with_peers: Counter[int] = field(default_factory=Counter)
    earlier: CheckpointDraft | None = None  # this one, as it was taken before it was opened again
    entry: Entry | None = None  # once it is stored

    @property
    def first(self) -> Reported:
        return self.reports[min(self.reports)]

    @property
    def has_arrived(self) -> bool:
        return None not in self.shares.values()

    @property
    def may_be_shard(self) -> bool:
        """Whether a file bears the number of the rank that gave it, as in `rank0.pt` or `__0_0.distcp`."""
        return any(
            rank in map(int, re.findall(r"[0-9]+", name_of(name)))
            for rank, manifest in self.shares.items()
            for name in manifest or ()
        )

    @property
    def validation(self) -> str:
        return next(filter(None, (self.reports[rank].validation for rank in sorted(self.reports))), "")


@dataclass(slots=True)
class Row:
    """The nth report of each rank, or the reports that make up a checkpoint."""

    index: int
    reports: dict[int, Reported] = field(default_factory=dict)
    checkpoint: CheckpointDraft | None = None
    withdrawn: CheckpointDraft | None = None  # it was taken too soon, and must not be resumed from
    lacks: Collection[int] = ()  # ranks that the attempt's end has left the checkpoint waiting for

    @property
    def metrics(self) -> dict[str, Any]:
        return self.reports[min(self.reports)].metrics


class ReportAligner:
    def __init__(self, world_size: int, earlier_savers: Collection[int] = ()) -> None:
        """`earlier_savers` gave the shares of the checkpoint that this attempt resumes from."""
        self.made = dict.fromkeys(range(world_size), 0)  # by running rank: how many reports
        self.drafts: list[CheckpointDraft] = []  # that are not whole yet, oldest first
        self.earlier_savers = set(earlier_savers)
        self._savers: set[int] = set()
        self._non_savers: dict[int, bool] = {}  # by rank: whether a checkpoint without it has looked like a shard
        self._silent: set[int] = set()  # non-savers that do not report at checkpoints either
        self._failed: set[int] = set()
        self._taken_without: deque[CheckpointDraft] = deque(maxlen=_MAX_REOPENED)
        self._withdrawals: list[Row] = []
        self._collectives: dict[int, int | None] = {}  # by rank, at its last heartbeat
        self._is_in_lockstep = False  # the ranks gave their last shares at the same collective
        self._sites_of_others: set[tuple[str, int]] = set()  # from which ranks other than 0 have reported
        self._rows: dict[int, Row] = {}
        self._order: deque[int] = deque()
        self._opened = 0

    def add(self, rank: int, report: Reported) -> None:
        """Raises ValueError if ranks give one checkpoint different names."""
        index = report.index
        if rank in self.made:
            self.made[rank] = index + 1
        if rank:
            self._sites_of_others.add(report.site)
        if index >= self._opened:
            self._opened = index + 1
            self._rows[index] = Row(index)
            self._order.append(index)
        if report.has_checkpoint:
            self._add_share(rank, report)
            return
        if row := self._rows.get(index):
            row.reports[rank] = report
        for draft in self._open_to(rank):
            if any(one.index == index and self._declines(rank, report, one) for one in draft.reports.values()):
                draft.declined.add(rank)
                draft.absent.discard(rank)
                self._silent.discard(rank)

    def receive(self, rank: int, index: int, manifest: Manifest | None, in_place: str = "") -> None:
        """None: that share is lost, and the checkpoint with it."""
        for draft in self.drafts:
            if rank in draft.reports and draft.reports[rank].index == index:
                draft.shares[rank] = manifest or {}
                draft.is_spoiled |= manifest is None
                if in_place:
                    draft.in_place[rank] = in_place

    def hear_heartbeat(self, rank: int, heartbeat: Heartbeat) -> None:
        before, self._collectives[rank] = self._collectives.get(rank), heartbeat.collectives
        if not self.drafts or not self._is_awaited(rank, draft := self.drafts[0]) or rank in self._failed:
            return
        draft.heartbeats[rank] += 1
        draft.heartbeats_with_peers[rank] += bool(heartbeat.waits_in) or before not in (None, heartbeat.collectives)

    def fail(self, rank: int) -> None:
        self._failed.add(rank)

    def finish(self, rank: int) -> None:
        """A rank that has returned will add to no checkpoint."""
        self.made.pop(rank, None)

    def awaited(self, draft: CheckpointDraft) -> list[int]:
        return [rank for rank in self.made if self._is_awaited(rank, draft)]

    @property
    def awaits_unknown_rank(self) -> bool:
        """Whether a checkpoint waits for a running rank that may never save."""
        unknown = self.made.keys() - {*self._savers, *self._non_savers, *self._failed}
        drafts = (draft for draft in self.drafts if not draft.first.is_automatic)
        return any(self._is_awaited(rank, draft) for draft in drafts for rank in unknown)

    def first_unstored(self, rank: int) -> float:
        """The first of this rank's reports whose checkpoint is still open."""
        own = (draft.reports.get(rank) or (draft.first if rank in draft.declined else None) for draft in self.drafts)
        return min((report.index for report in own if report), default=math.inf)

    def take_whole(self) -> list[Row]:
        """In order, but for rows that had run too far ahead."""
        whole, self._withdrawals = self._withdrawals, []
        while self.drafts and (draft := self.drafts[0]).has_arrived:
            for rank in self.awaited(draft):
                if self._is_at_other_work(rank, draft):
                    self._silent.add(rank)
                    self._non_savers[rank] = draft.may_be_shard
            if self.awaited(draft):
                break
            whole += self._take(draft)
        reporting = (made for rank, made in self.made.items() if rank not in self._silent)
        passed = min([min(reporting, default=self._opened), *(draft.first.index for draft in self.drafts)])
        return whole + self._take_rows(passed)

    def take_rest(self) -> list[Row]:
        """Once the workers are gone. What is left afterwards is known to lack a share."""
        self._failed.update(self.made)
        rest = self.take_whole()
        for draft in list(self.drafts):
            lacks = self.awaited(draft)
            if draft.has_arrived and self._savers.isdisjoint(lacks) and not (lacks and draft.first.is_automatic):
                rest += self._take(draft)
                rest[-1].lacks = lacks
        return rest

    def is_one_behind(self, failed: Set[int | None]) -> bool:
        """Whether a running rank has yet to make the last report of those that failed."""
        theirs = min((made for rank, made in self.made.items() if rank in failed), default=0)
        return any(made == theirs - 1 for rank, made in self.made.items() if rank not in failed | self._silent)

    def can_complete_without(self, failed: Set[int | None]) -> bool:
        """Whether some checkpoint waits only for ranks that are still running."""
        ranks = [rank for rank in failed if rank is not None]
        return any(
            all(not self._is_awaited(rank, draft) and draft.shares.get(rank, {}) is not None for rank in ranks)
            for draft in self.drafts
        )

    def _add_share(self, rank: int, report: Reported) -> None:
        draft = self._find_draft(rank, report)
        if draft and draft not in self.drafts:
            draft = self._reopen(rank, draft)
        if not draft:
            later = (place for place, other in enumerate(self.drafts) if self._is_later(other, report))
            self.drafts.insert(next(later, len(self.drafts)), draft := CheckpointDraft())
        for other in self.drafts[: self.drafts.index(draft)]:
            other.skipped.add(rank)
        for other in self._taken_without if rank in self._non_savers else ():
            other.absent.discard(rank)
        if not report.is_automatic:
            self._savers.add(rank)
            self._non_savers.pop(rank, None)
            self._silent.discard(rank)
        draft.reports[rank], draft.shares[rank] = report, None
        draft.declined |= self._who_declines(report)
        draft.name = draft.name or report.checkpoint_name
        if report.checkpoint_name not in (None, draft.name):
            raise ValueError(
                "Ranks gave one checkpoint two values of checkpoint_dir_name: "
                f"{draft.name!r} and {report.checkpoint_name!r}."
            )

    def _open_to(self, rank: int) -> list[CheckpointDraft]:
        """The checkpoints to which this rank may still add, oldest first."""
        taken = [draft for draft in self._taken_without if rank in draft.absent] if rank in self._non_savers else []
        return taken + [draft for draft in self.drafts if not _has_passed(rank, draft)]

    def _find_draft(self, rank: int, report: Reported) -> CheckpointDraft | None:
        """The number of a report does not say it all, since a rank may make reports that the others do not."""
        declining = self._who_declines(report)
        drafts = [
            draft
            for draft in self._open_to(rank)
            if draft.first.is_automatic == report.is_automatic and declining.isdisjoint(draft.reports)
        ]
        same_number = [draft for draft in drafts if draft.first.index == report.index]
        if report.is_automatic:
            return next(iter(same_number), None)
        same_moment = [draft for draft in drafts if not _collectives_between(draft.first, report)]
        same_call = [draft for draft in same_moment if draft.first.site == report.site]
        if not self._is_in_lockstep:  # the ranks may take turns to save, with a barrier between them
            same_moment += [
                draft
                for draft in same_number
                if draft.first.site == report.site or _collectives_between(draft.first, report) <= len(self.made)
            ]
        others = [draft for draft in same_moment if draft in same_number or draft in self.drafts]
        return next(iter(same_call + sorted(others, key=lambda draft: draft not in same_number)), None)

    def _reopen(self, rank: int, first: CheckpointDraft) -> CheckpointDraft:
        """That checkpoint and those after it, since they all lack this rank's share."""
        taken = list(self._taken_without)
        early = [draft for draft in taken[taken.index(first) :] if rank in draft.absent]
        for draft in early:
            self._taken_without.remove(draft)
            self._withdrawals.append(Row(draft.first.index, withdrawn=draft))
        self.drafts[:0] = [
            CheckpointDraft(
                dict(old.reports), dict(old.shares), dict(old.in_place), old.name, declined=old.declined, earlier=old
            )
            for old in early
        ]
        self._silent.clear()  # the others are likely to be as slow
        return self.drafts[0]

    def _is_later(self, draft: CheckpointDraft, report: Reported) -> bool:
        first = draft.first
        if first.is_automatic or not self._who_declines(report).isdisjoint(draft.reports):
            return first.index > report.index
        return bool(_collectives_between(first, report)) and (first.collectives or 0) > (report.collectives or 0)

    def _who_declines(self, share: Reported) -> set[int]:
        reports = row.reports if (row := self._rows.get(share.index)) else {}
        return {rank for rank, report in reports.items() if self._declines(rank, report, share)}

    def _declines(self, rank: int, report: Reported, share: Reported) -> bool:
        """Whether a report without files is the same call as `share`. Scripts often log on rank 0 alone."""
        return not _collectives_between(report, share) and (rank != 0 or report.site in self._sites_of_others)

    def _is_awaited(self, rank: int, draft: CheckpointDraft) -> bool:
        if rank not in self.made or _has_passed(rank, draft):
            return False
        will_say_nothing = rank in self._non_savers and (rank in self._silent or rank in self._failed)
        return draft.first.is_automatic or not will_say_nothing or (draft.may_be_shard and not self._non_savers[rank])

    def _is_at_other_work(self, rank: int, draft: CheckpointDraft) -> bool:
        if rank in self._savers or rank in self._failed or draft.first.is_automatic:
            return False
        if draft.heartbeats_with_peers[rank] >= _HEARTBEATS:
            return True
        if draft.heartbeats[rank] < _HEARTBEATS:
            return False
        arrived = [one for one in self.drafts if one.has_arrived]
        if rank in self.earlier_savers or all(one.may_be_shard for one in arrived):
            return len(arrived) > 1 and draft.heartbeats[rank] >= _HEARTBEATS_FOR_SHARD
        # In a job that uses collectives, a rank that does not get to the next one may still be saving.
        return len(arrived) > 1 or not self._collectives.get(rank)

    def _take(self, draft: CheckpointDraft) -> list[Row]:
        self.drafts.remove(draft)
        if not draft.first.is_automatic:
            draft.absent = {rank for rank in self.made if not _has_passed(rank, draft)}
            if draft.absent:
                self._taken_without.append(draft)
            if non_savers := draft.declined - self._savers:
                self._non_savers |= dict.fromkeys(non_savers, draft.may_be_shard)
            if len(draft.reports) > 1:
                counts = {report.collectives for report in draft.reports.values()}
                self._is_in_lockstep = len(counts) == 1 and None not in counts
        index = draft.first.index
        rows = self._take_rows(index + 1)
        reports = rows.pop().reports if rows and rows[-1].index == index else {}
        return [*rows, Row(index, reports | draft.reports, draft)]

    def _take_rows(self, before: int) -> list[Row]:
        rows = []
        while self._order and (self._order[0] < before or len(self._order) > _MAX_LEAD):
            rows.append(self._rows.pop(self._order.popleft()))
        return [row for row in rows if row.reports]


def _has_passed(rank: int, draft: CheckpointDraft) -> bool:
    return rank in draft.reports or rank in draft.declined or rank in draft.skipped


def _collectives_between(one: Reported, other: Reported) -> int:
    """0 where that is not known."""
    return 0 if one.collectives is None or other.collectives is None else abs(one.collectives - other.collectives)
