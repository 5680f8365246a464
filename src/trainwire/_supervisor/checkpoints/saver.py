"""Takes an attempt's reports to stored checkpoints and to the user's callbacks. Files move only in the background."""

from __future__ import annotations

import contextlib
import math
import re
import secrets
import shutil
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Set
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trainwire._agent.protocol.events import Heartbeat, Reported, Share
from trainwire._background import in_background
from trainwire._errors import ControllerError
from trainwire._net.explain.words import count, ranks
from trainwire._run.storage.checkpoint import RANKS_FOLDER, Checkpoint, checkpoint_at
from trainwire._run.storage.checkpoints import CheckpointDetails, share_folder
from trainwire._run.storage.files import Manifest, manifest_totals, name_of
from trainwire._run.storage.index import Entry
from trainwire._run.storage.stores import LocalStore
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.callbacks import call_hook
from trainwire._supervisor.checkpoints.transfer import FileTransfer
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.lifecycle.state import CheckpointStatus

_MENTION_EVERY_S = 30.0
_UNKNOWN_RANKS_S = 5.0
_CALLBACKS_S = 0.1  # at a time, so that the loop still hears signals
# How far ranks may run apart and still have their metrics lined up. Checkpoints always are.
_MAX_LEAD = 10_000
_MAX_REOPENED = 100
_HEARTBEATS = 3
_HEARTBEATS_FOR_SHARD = 30


class _IncomingShare(NamedTuple):
    rank: int
    number: int  # of the question whose answer the worker waits for
    report: int


class CheckpointSaver:
    def __init__(
        self, context: RunContext, agents: Agents, transfer: FileTransfer, staging: Path, wake: Callable[..., None]
    ) -> None:
        self._size = len(agents.host_of_rank)
        self._resumed = next(reversed(context.run.checkpoints.of_series()), None)
        self.aligner = ReportAligner(self._size, self._resumed.ranks if self._resumed else ())
        self.is_behind = False  # reports come faster than the callbacks take them
        self.on_row: Callable[[Row], None] = lambda row: None
        self._context = context
        self._agents = agents
        self._transfer = transfer
        self._staging = staging
        self._wake = wake
        self._is_local = isinstance(context.run.checkpoints.store, LocalStore)
        self._has_given_up = False
        self._stored = 0
        self._last_stored = Row(-1)
        self._last_shares: dict[int, Manifest | None] = {}  # of the script's own last checkpoint
        self._answer_at: float | None = None  # see `_answer_uploads`
        self._pulls: dict[_IncomingShare, Future[Manifest]] = {}
        self._arrived: list[_IncomingShare] = []
        self._queue: deque[Row] = deque()
        self._commit: Future[Checkpoint | None] | None = None
        self._commit_began = self._mention_at = 0.0
        if self._resumed and self._resumed.workers != self._size and (own := _own_files(self._resumed)):
            context.recorder.notify(
                f"warning: {count(self._resumed.workers, 'worker')} saved {self._resumed.name}, each with its own "
                f"{own[0]}, and now there are {self._size}. A rank that had none gets the lowest rank's."
            )

    @property
    def is_sending(self) -> bool:
        """To remote storage, whose client has time limits of its own."""
        return self._commit is not None and not self._is_local

    def first_unstored(self, rank: int) -> float:
        """The first of this rank's reports whose checkpoint is neither stored nor dropped."""
        queued = (row.reports[rank].index if rank in row.reports else row.index for row in self._queued_checkpoints)
        return min([self.aligner.first_unstored(rank), *queued])

    @property
    def _queued_checkpoints(self) -> list[Row]:
        return [row for row in self._queue if row.checkpoint or row.withdrawn]

    def status(self, failed: Set[int | None]) -> CheckpointStatus:
        aligner = self.aligner
        is_writing = self._commit is not None and self._is_local
        is_due = not all(draft.has_arrived for draft in aligner.drafts)
        unstored = [*(draft.first.index for draft in aligner.drafts), *(row.index for row in self._queued_checkpoints)]
        is_busy = bool(self._pulls or self._queue)
        return CheckpointStatus(
            stored=self._stored,
            was_warned=any(report.after_notice for report in self._last_stored.reports.values()),
            reports=max(aligner.made.values(), default=0),
            first_unstored=min(unstored, default=math.inf),
            is_uploading=is_busy or is_due,
            is_committing=bool(self._queue),
            may_complete=bool(failed) and (is_busy or aligner.can_complete_without(failed)),
            is_one_behind=bool(failed) and aligner.is_one_behind(failed),
            stuck_s=self._context.recorder.stuck_s,
            commit_s=time.monotonic() - self._commit_began if is_writing else 0.0,
        )

    def add(self, rank: int, report: Reported) -> None:
        if report.validation and not self._context.inputs.validation:
            raise ControllerError("report(validation) needs a trainer that has a validation_config.")
        try:
            self.aligner.add(rank, report)
        except ValueError as error:
            raise ControllerError(str(error), error) from None

    def receive(self, rank: int, number: int, share: Share) -> None:
        upload = _IncomingShare(rank, number, share.report)
        if share.storage_error:
            raise self._cannot_store(self._context.run.path, OSError(share.storage_error))
        if share.folder:
            host, target = self._agents.host_of_rank[rank], share_folder(self._staging, share.report, rank)
            self._pulls[upload] = in_background(self._transfer.pull, host, share.folder, share.stock, target)
            self._pulls[upload].add_done_callback(self._wake)
        else:
            self.aligner.receive(rank, share.report, share.manifest, share.in_place)
            self._arrived.append(upload)

    def tick(self, is_hurried: bool, is_over: bool) -> None:
        """`is_hurried`: the driver must end soon, so callbacks hear only of checkpoints. `is_over`: no worker runs."""
        for upload in [upload for upload, pull in self._pulls.items() if pull.done()]:
            self._finish_pull(upload, self._pulls.pop(upload))
        if not self._has_given_up:
            self._queue.extend(self.aligner.take_rest() if is_over else self.aligner.take_whole())
        deadline, self.is_behind = time.monotonic() + _CALLBACKS_S, False
        while self._queue and not self.is_behind and self._is_stored(self._queue[0]):
            self._finish_row(self._queue.popleft(), is_hurried)
            self.is_behind = bool(self._queue) and time.monotonic() >= deadline
        if self.is_behind:
            self._wake(None)
        if self._arrived:
            self._answer_uploads()

    def give_up(self) -> None:
        """After the storage or a callback has failed. A checkpoint that is being stored still finishes."""
        self._has_given_up = True
        while len(self._queue) > bool(self._commit):
            self._queue.pop()

    def _answer_uploads(self) -> None:
        """A worker waits for the storage, which it could otherwise outrun.

        It waits for its peers only once, while it is unknown whether they save too. If they do not, its checkpoint is
        thus stored by the time that `report()` returns.
        """
        if self.aligner.awaits_unknown_rank:
            self._answer_at = self._answer_at or time.monotonic() + _UNKNOWN_RANKS_S
            if time.monotonic() < self._answer_at:
                return
        storing = self._queue[0].index if self._queue else math.inf
        for upload in [upload for upload in self._arrived if upload.report < storing]:
            self._arrived.remove(upload)
            self._agents.answer(upload.rank, upload.number, None)

    def _finish_pull(self, upload: _IncomingShare, pull: Future[Manifest]) -> None:
        error = pull.exception()
        if isinstance(error, ControllerError):
            raise self._cannot_store(self._context.run.path, error.controller_failure)
        self.aligner.receive(upload.rank, upload.report, None if error else pull.result())
        if error:
            self._agents.answer(upload.rank, upload.number, OSError(str(error)))
        else:
            self._arrived.append(upload)

    def _is_stored(self, row: Row) -> bool:
        """Starts storing its checkpoint, if it has one."""
        if (row.checkpoint or row.withdrawn) and not self._commit:
            self._commit, self._commit_began = in_background(self._store, row), time.monotonic()
            self._commit.add_done_callback(self._wake)
            self._mention_at = self._commit_began + _MENTION_EVERY_S
        if self._commit and time.monotonic() >= self._mention_at:
            self._mention_at += _MENTION_EVERY_S
            self._context.recorder.notify(f"still storing a checkpoint in {self._context.run.place}")
        return not self._commit or self._commit.done()

    def _finish_row(self, row: Row, is_hurried: bool) -> None:
        commit, self._commit = self._commit, None
        if commit and (error := commit.exception()):
            raise self._cannot_store(self._context.run.place, error)
        if checkpoint := commit and commit.result():
            self._stored, self._last_stored = self._stored + 1, row
        if row.reports:
            self.on_row(row)
        if self._context.config.callbacks and not self._has_given_up and (checkpoint or not is_hurried):
            metrics = [report.metrics for _, report in sorted(row.reports.items()) if not report.is_automatic]
            if metrics:
                call_hook(self._context.public, "after_report", metrics=metrics, checkpoint=checkpoint)

    def _store(self, row: Row) -> Checkpoint | None:
        if row.withdrawn:
            self._withdraw(row.withdrawn)
        if not (draft := row.checkpoint):
            return None
        context, run, shares = self._context, self._context.run, self._shares_of(draft)
        draft.is_spoiled |= bool(draft.earlier and draft.earlier.is_spoiled)
        if draft.is_spoiled:
            for folder, _ in shares.values():
                shutil.rmtree(folder, ignore_errors=True)
            return None
        if lacks := row.lacks or self._absent_shards(draft):
            self._set_aside(draft, shares, lacks)
            return None
        keep, givers = context.config.checkpoint_config, tuple(sorted(draft.shares))
        details = CheckpointDetails(row.metrics, context.inputs.metadata, draft.validation, givers, self._size)
        before = run.checkpoints.of_series()[-1:]
        if draft.in_place:
            entry, removed = run.checkpoints.adopt(_name_in_place(draft), details, keep)
        else:
            name = draft.name or (draft.earlier.entry.name if draft.earlier and draft.earlier.entry else None)
            entry, removed = run.checkpoints.commit(shares, name, details, keep)
            context.recorder.leave_room(sum(manifest_totals(manifest)[1] for _, manifest in shares.values()))
        draft.entry, draft.earlier = entry, None
        if not draft.first.is_automatic:
            self._last_shares = draft.shares
        context.recorder.checkpoint_stored(entry, row.index, manifest_totals(entry.files)[1], removed)
        if (own := _own_files(entry)) and not any(map(_own_files, before)):
            context.recorder.notify(
                f"the ranks' copies of {own[0]} differ, so all are kept, and each rank gets its own back. If they "
                "hold the same, save room by giving that file on rank 0 only."
            )
        with contextlib.suppress(OSError):  # the checkpoint is safe, and the log goes again with the next
            run.publish()
        return checkpoint_at(run.checkpoints.store.place_of(entry))

    def _shares_of(self, draft: CheckpointDraft) -> dict[int, tuple[Path, Manifest]]:
        """Of one that was opened again, all that had been stored counts as one share."""
        stored = draft.earlier.shares if draft.earlier else {}
        shares = {rank: manifest or {} for rank, manifest in draft.shares.items() if rank not in stored}
        if draft.earlier and draft.earlier.entry:
            shares[min(stored)] = draft.earlier.entry.files
        return {rank: (self._folder_of(draft, rank), manifest) for rank, manifest in shares.items()}

    def _folder_of(self, draft: CheckpointDraft, rank: int) -> Path:
        return share_folder(self._staging, draft.reports[rank].index, rank)

    def _withdraw(self, draft: CheckpointDraft) -> None:
        folder = None if draft.in_place else self._folder_of(draft, min(draft.shares))
        if draft.entry and self._context.run.checkpoints.withdraw(draft.entry, folder):
            self._context.recorder.note("checkpoint_removed", name=draft.entry.name, reason="incomplete")
        else:
            draft.is_spoiled = True

    def _absent_shards(self, draft: CheckpointDraft) -> list[int]:
        """Ranks that have left this checkpoint out, and whose files of last time no other rank has given."""
        absent = [rank for rank in range(self._size) if rank not in draft.reports and rank not in draft.declined]
        if draft.first.is_automatic:
            return absent
        if not self._last_shares:
            returned = self.aligner.earlier_savers - self.aligner.made.keys()
            return [rank for rank in absent if rank in returned and draft.may_be_shard]
        given = {name for manifest in draft.shares.values() for name in manifest or ()}
        return [rank for rank in absent if not given.issuperset(self._last_shares.get(rank) or ())]

    def _set_aside(
        self, draft: CheckpointDraft, shares: Mapping[int, tuple[Path, Manifest]], lacks: Collection[int]
    ) -> None:
        kept = self._context.run.path / (
            next(iter(draft.in_place.values()), "") or f"incomplete-{secrets.token_hex(4)}"
        )
        for rank, (folder, _) in shares.items():
            if rank not in draft.in_place:
                kept.mkdir(exist_ok=True)
                folder.rename(kept / f"rank{rank}")
        self._context.recorder.notify(
            f"warning: a checkpoint seems to lack the files of {ranks(lacks)}, so it is not resumed from; "
            f"those of {ranks(draft.shares)} are in {kept}"
        )

    def _cannot_store(self, place: object, error: BaseException) -> ControllerError:
        cause = getattr(error, "strerror", None) or error
        return ControllerError(f"Cannot store a checkpoint in {place}: {cause}. Earlier checkpoints are intact.", error)


def _name_in_place(draft: CheckpointDraft) -> str:
    name, *others = sorted(set(draft.in_place.values()))
    if others:
        raise ValueError(f"ranks have stored it in two folders, {name!r} and {others[0]!r}, and must name one")
    if sent := draft.shares.keys() - draft.in_place.keys():
        raise ValueError(f"{ranks(sent)} gave files to upload, while the others used NO_UPLOAD or checkpoint_upload_fn")
    return name


def _own_files(entry: Entry) -> list[str]:
    """The names under which its ranks gave different content."""
    return [name_of(name).split("/", 2)[-1] for name in entry.files if name.startswith(f"{RANKS_FOLDER}/")]


# Lines up the ranks' reports, and knows when every share of a checkpoint is in. Nothing tells a rank that saves nothing
# from one that is slow to save. So a checkpoint waits for the ranks that have given shares before, and for any other
# only until its heartbeats show that it is at other work. If such a rank gives a share after all, the checkpoints that
# were taken without it are opened again.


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
