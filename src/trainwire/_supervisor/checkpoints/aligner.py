"""Lines up the ranks' reports, and knows when every share of a checkpoint is in.

Nothing tells a rank that saves nothing from one that is slow to save. So a checkpoint waits for the ranks that have
given shares before, and for any other only until its heartbeats show that it is at other work. If such a rank gives a
share after all, the checkpoints that were taken without it are opened again.
"""

from __future__ import annotations

import math
import re
import signal
from collections import Counter, deque
from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass, field
from typing import Any

from trainwire._agent.protocol.events import Exited, Heartbeat, Raised, Reported
from trainwire._boot._trainwire_activity import CHECKPOINT
from trainwire._run.storage.files import Manifest, name_of
from trainwire._run.storage.index import Entry

# How far ranks may run apart and still have their metrics lined up. Checkpoints always are.
_MAX_LEAD = 10_000
_MAX_REOPENED = 100
_HEARTBEATS = 3
_HEARTBEATS_FOR_SHARD = 30
_NO_RANK_NUMBER = re.compile(r"(epoch|step|iter|version)[-_=]?[0-9]+|[0-9]+\.[0-9]+|[0-9]+-of-0*1\b", re.IGNORECASE)
_TOLD_TO_END = re.compile(r"SystemExit|KeyboardInterrupt|\S*SIGTERM")


@dataclass(eq=False)
class CheckpointDraft:
    reports: dict[int, Reported] = field(default_factory=dict)  # of the ranks that give a share
    shares: dict[int, Manifest | None] = field(default_factory=dict)  # None: on its way
    in_place: dict[int, str] = field(default_factory=dict)  # by rank: the name under which the user has stored it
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
    def name(self) -> str | None:
        return next(filter(None, (report.checkpoint_name for report in self.reports.values())), None)

    @property
    def has_arrived(self) -> bool:
        return None not in self.shares.values()

    @property
    def may_be_shard(self) -> bool:
        """Whether a file bears the number of the rank that gave it, as in `rank0.pt` or `__0_0.distcp`."""
        return any(
            rank in map(int, re.findall(r"[0-9]+", _NO_RANK_NUMBER.sub("", name_of(name))))
            for rank, manifest in self.shares.items()
            for name in manifest or ()
        )

    @property
    def unlike_ranks(self) -> list[int]:
        """Those whose files are named like no other rank's."""
        by_rank = {rank: patterns for rank in self.shares if (patterns := self.patterns_of([rank]))}
        uses = Counter(pattern for patterns in by_rank.values() for pattern in patterns)
        unlike = [rank for rank, patterns in by_rank.items() if all(uses[pattern] == 1 for pattern in patterns)]
        return unlike if len(by_rank) > 1 else []

    @property
    def validation(self) -> str:
        return next(filter(None, (self.reports[rank].validation for rank in sorted(self.reports))), "")

    def patterns_of(self, ranks: Iterable[int]) -> set[str]:
        """The names of their files, but for numbers."""
        return {re.sub(r"[0-9]+", "#", name_of(name)) for rank in ranks for name in self.shares.get(rank) or ()}


@dataclass(slots=True)
class Row:
    """The nth report of each rank, or the reports that make up a checkpoint."""

    index: int
    reports: dict[int, Reported] = field(default_factory=dict)
    checkpoint: CheckpointDraft | None = None
    withdrawn: CheckpointDraft | None = None  # it was taken too soon, and must not be resumed from
    lacks: Collection[int] = ()  # ranks whose files the checkpoint seems to lack

    @property
    def metrics(self) -> dict[str, Any]:
        return self.reports[min(self.reports)].metrics


class ReportAligner:
    def __init__(self, world_size: int, resumed: Entry | None = None) -> None:
        self.made = dict.fromkeys(range(world_size), 0)  # by running rank: how many reports
        self.drafts: list[CheckpointDraft] = []  # that are not whole yet, oldest first
        self._size = world_size
        self._earlier_savers = set(resumed.ranks if resumed else ())
        self._earlier_non_savers = self.made.keys() - resumed.ranks if resumed and resumed.workers == world_size else ()
        self._savers: set[int] = set()
        self._non_savers: dict[int, bool] = {}  # by rank: whether a checkpoint without it has looked like a shard
        self._silent: set[int] = set()  # non-savers that do not report at checkpoints either
        self._failed: set[int] = set()
        self._left: set[int] = set()  # failed ranks that did not crash, but ended as a signal told them to
        self._usual: CheckpointDraft | None = None  # the last whole one, but for one rank's extra checkpoints
        self._taken_without: deque[CheckpointDraft] = deque(maxlen=_MAX_REOPENED)
        self._withdrawals: list[Row] = []
        self._last_heartbeats = dict.fromkeys(self.made, Heartbeat())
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
        before, self._last_heartbeats[rank] = self._last_heartbeats[rank].collectives, heartbeat
        if self.drafts and rank not in self._failed:
            has_met_peers = bool(heartbeat.waits_in) or before not in (None, heartbeat.collectives)
            self.drafts[0].heartbeats[rank] += 1
            self.drafts[0].heartbeats_with_peers[rank] += has_met_peers

    def fail(self, rank: int, end: Raised | Exited) -> None:
        if rank not in self._failed and _was_told_to_end(end):
            self._left.add(rank)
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
            if self._move_out_extra_share(draft):
                continue
            for rank in self.awaited(draft):
                if self._is_at_other_work(rank, draft):
                    self._silent.add(rank)
                    self._non_savers[rank] = draft.may_be_shard
            if self.awaited(draft) or self._may_hold_extra_share(draft):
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
            may_be_whole = self._savers.isdisjoint(lacks) or not self._is_like_usual(draft)
            if draft.has_arrived and may_be_whole and not (lacks and draft.first.is_automatic):
                rest += self._take(draft, lacks)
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

    def _add_share(self, rank: int, report: Reported) -> CheckpointDraft:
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
        if draft.name and report.checkpoint_name not in (None, draft.name):
            raise ValueError(
                "Ranks gave one checkpoint two values of checkpoint_dir_name: "
                f"{draft.name!r} and {report.checkpoint_name!r}."
            )
        draft.reports[rank], draft.shares[rank] = report, None
        draft.heartbeats[rank] = draft.heartbeats_with_peers[rank] = 0
        draft.declined |= self._who_declines(report)
        return draft

    def _may_hold_extra_share(self, draft: CheckpointDraft) -> bool:
        """A rank may save something alone, such as the best model, before its shard. Its next share tells."""
        if draft.earlier or draft.first.after_notice or draft.first.is_automatic:
            return False
        if self._usual and self._usual.unlike_ranks:
            return False
        return any(
            draft.heartbeats_with_peers[rank] < _HEARTBEATS
            and draft.heartbeats[rank] < _HEARTBEATS_FOR_SHARD
            and all(later.shares.get(rank) is None for later in self.drafts[1:])
            for rank in draft.unlike_ranks
            if rank in self.made and rank not in self._failed
        )

    def _move_out_extra_share(self, draft: CheckpointDraft) -> bool:
        """Such a share becomes a checkpoint of its own, and that rank's later ones are lined up again."""
        if len(self.drafts) < 2 or any(one.earlier or one.is_spoiled or one.in_place for one in self.drafts):
            return False
        rank = next((rank for rank in draft.unlike_ranks if self._next_share_fits(rank, draft)), None)
        if rank is None:
            return False
        given = [(one.reports.pop(rank), one.shares.pop(rank)) for one in self.drafts if rank in one.reports]
        (report, manifest), *later = given
        for one in self.drafts:
            one.skipped.discard(rank)
        alone = CheckpointDraft({rank: report}, {rank: manifest}, skipped=set(range(self._size)) - {rank})
        self.drafts = [alone, *(one for one in self.drafts if one.reports)]
        for report, manifest in later:
            self._add_share(rank, report).shares[rank] = manifest
        return True

    def _next_share_fits(self, rank: int, draft: CheckpointDraft) -> bool:
        following = next((later for later in self.drafts[1:] if rank in later.reports), None)
        others = draft.reports.keys() - {rank}
        if not following or _collectives_between(following.reports[rank], draft.reports[min(others)]):
            return False
        patterns = following.patterns_of([rank])
        return bool(patterns & draft.patterns_of(others)) and not patterns >= draft.patterns_of([rank])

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
            CheckpointDraft(dict(old.reports), dict(old.shares), dict(old.in_place), declined=old.declined, earlier=old)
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
        if rank in self._failed and self._had_nothing_to_give(rank, draft):
            return False
        will_say_nothing = rank in self._non_savers and (rank in self._silent or rank in self._failed)
        return draft.first.is_automatic or not will_say_nothing or (draft.may_be_shard and not self._non_savers[rank])

    def _had_nothing_to_give(self, rank: int, draft: CheckpointDraft) -> bool:
        """Of a rank that has failed. At a pre-emption, the others often just exit while rank 0 saves."""
        if rank in self._savers or rank in self._earlier_savers or draft.first.is_automatic or draft.may_be_shard:
            return False
        return rank in self._earlier_non_savers or (rank in self._left and draft.first.after_notice)

    def _is_at_other_work(self, rank: int, draft: CheckpointDraft) -> bool:
        if rank in self._savers or rank in self._failed or draft.first.is_automatic:
            return False
        if draft.heartbeats_with_peers[rank] >= _HEARTBEATS:
            return True
        if draft.heartbeats[rank] < _HEARTBEATS:
            return False
        arrived = [one for one in self.drafts if one.has_arrived]
        if rank in self._earlier_savers or all(one.may_be_shard for one in arrived):
            return len(arrived) > 1 and draft.heartbeats[rank] >= _HEARTBEATS_FOR_SHARD
        return len(arrived) > 1 or not self._may_be_saving(rank, draft)

    def _may_be_saving(self, rank: int, draft: CheckpointDraft) -> bool:
        """In a job with collectives, until it has begun one more than the savers: a wait on a GPU does not show."""
        heartbeat = self._last_heartbeats[rank]
        if (use := heartbeat.time_use) and CHECKPOINT in use.awake | use.asleep:
            return True
        begun = heartbeat.collectives or 0
        return begun > 0 and any(begun <= (self._last_heartbeats[one].collectives or begun) for one in draft.shares)

    def _is_like_usual(self, draft: CheckpointDraft) -> bool:
        """One that is not, such as rank 0's export of the final model, needs none of the other ranks' files."""
        if not (usual := self._usual) or draft.may_be_shard:
            return True
        own = draft.patterns_of(draft.shares)
        return own == usual.patterns_of(draft.shares) or bool(
            own & usual.patterns_of(usual.shares.keys() - draft.shares)
        )

    def _absent_shards(self, draft: CheckpointDraft) -> list[int]:
        """Ranks that have left this checkpoint out, and whose usual files no other rank has given."""
        absent = [rank for rank in range(self._size) if rank not in draft.reports and rank not in draft.declined]
        if draft.first.is_automatic:
            return absent
        if not self._usual:
            returned = self._earlier_savers - self.made.keys()
            return [rank for rank in absent if rank in returned and draft.may_be_shard]
        given = {name for manifest in draft.shares.values() for name in manifest or ()}
        lacks = [rank for rank in absent if not given.issuperset(self._usual.shares.get(rank) or ())]
        return lacks if lacks and self._is_like_usual(draft) else []

    def _take(self, draft: CheckpointDraft, lacks: Collection[int] = ()) -> list[Row]:
        lacks = lacks or self._absent_shards(draft)
        self.drafts.remove(draft)
        if not draft.first.is_automatic:
            draft.absent = {rank for rank in self.made if not _has_passed(rank, draft)}
            if not (lacks or draft.is_spoiled) and (len(draft.shares) > 1 or self._is_like_usual(draft)):
                self._usual = draft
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
        return [*rows, Row(index, reports | draft.reports, draft, lacks=lacks)]

    def _take_rows(self, before: int) -> list[Row]:
        rows = []
        while self._order and (self._order[0] < before or len(self._order) > _MAX_LEAD):
            rows.append(self._rows.pop(self._order.popleft()))
        return [row for row in rows if row.reports]


def _was_told_to_end(end: Raised | Exited) -> bool:
    if isinstance(end, Raised):
        return bool(_TOLD_TO_END.match(end.summary))
    return end.code >= 0 or -end.code in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def _has_passed(rank: int, draft: CheckpointDraft) -> bool:
    return rank in draft.reports or rank in draft.declined or rank in draft.skipped


def _collectives_between(one: Reported, other: Reported) -> int:
    """0 where that is not known."""
    return 0 if one.collectives is None or other.collectives is None else abs(one.collectives - other.collectives)
