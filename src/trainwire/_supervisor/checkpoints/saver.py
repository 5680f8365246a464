"""Takes an attempt's reports to stored checkpoints and to the user's callbacks. Files move only in the background."""

from __future__ import annotations

import contextlib
import math
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Set
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from trainwire import _printing
from trainwire._agent.protocol.events import Event, Exited, Heartbeat, Raised, Refusal, Reported, Returned, Share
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
from trainwire._supervisor.checkpoints.aligner import CheckpointDraft, ReportAligner, Row
from trainwire._supervisor.checkpoints.transfer import FileTransfer
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.lifecycle.state import CheckpointStatus

_MENTION_EVERY_S = 30.0
_UNKNOWN_RANKS_S = 5.0
_CALLBACKS_S = 0.1  # at a time, so that the loop still hears signals


class _IncomingShare(NamedTuple):
    rank: int
    number: int  # of the question whose answer the worker waits for
    report: int


class _WarnedLoops:
    """After its checkpoint for a pre-emption, a loop may save in its own way. So it must be seen to train again."""

    def __init__(self) -> None:
        self.training: set[int] = set()
        self._first: dict[int, Heartbeat] = {}  # by rank; it also covers time before that checkpoint

    def hear(self, rank: int, heartbeat: Heartbeat) -> None:
        first, use = self._first.setdefault(rank, heartbeat), heartbeat.time_use
        has_stepped = heartbeat is not first and use and use.steps
        if has_stepped or heartbeat.times_warned is None or heartbeat.times_warned > max(first.times_warned or 0, 1):
            self.training.add(rank)


class CheckpointSaver:
    def __init__(
        self, context: RunContext, agents: Agents, transfer: FileTransfer, staging: Path, wake: Callable[..., None]
    ) -> None:
        self._size = len(agents.host_of_rank)
        resumed = next(reversed(context.run.checkpoints.of_series()), None)
        self.aligner = ReportAligner(self._size, resumed)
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
        self._warned_loops: _WarnedLoops | None = None  # once a checkpoint has been stored for a pre-emption
        self._answer_at: float | None = None  # see `_answer_uploads`
        self._pulls: dict[_IncomingShare, Future[Manifest]] = {}
        self._arrived: list[_IncomingShare] = []
        self._queue: deque[Row] = deque()
        self._commit: Future[Checkpoint | None] | None = None
        self._commit_began = self._mention_at = 0.0
        if resumed and resumed.workers != self._size and (own := _own_files(resumed)):
            context.recorder.notify(
                f"warning: {count(resumed.workers, 'worker')} saved {resumed.name}, each with its own "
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
            was_warned=self._warned_loops is not None and self._warned_loops.training >= aligner.made.keys() - failed,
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

    def hear(self, rank: int, event: Event) -> None:
        match event:
            case Heartbeat():
                self.aligner.hear_heartbeat(rank, event)
                if self._warned_loops:
                    self._warned_loops.hear(rank, event)
            case Raised() | Exited():
                self.aligner.fail(rank, event)
            case Returned():
                self.aligner.finish(rank)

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
            self._agents.answer(upload.rank, upload.number, Refusal.of(OSError(str(error))))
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
            self._stored += 1
            if any(report.after_notice for report in row.reports.values()):
                self._warned_loops = self._warned_loops or _WarnedLoops()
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
        if row.lacks:
            self._set_aside(draft, shares, row.lacks)
            return None
        keep, givers = context.config.checkpoint_config, tuple(sorted(draft.shares))
        details = CheckpointDetails(row.metrics, context.inputs.metadata, draft.validation, givers, self._size)
        before = next(([entry] for entry in reversed(run.checkpoints.entries) if not entry.series), [])
        if draft.in_place:
            entry, removed = run.checkpoints.adopt(_name_in_place(draft), details, keep)
        else:
            name = draft.name or (draft.earlier.entry.name if draft.earlier and draft.earlier.entry else None)
            entry, removed = run.checkpoints.commit(shares, name, details, keep)
            size = sum(manifest_totals(manifest)[1] for _, manifest in shares.values())
            context.recorder.leave_room(size)
            _printing.leave_room(run.path, size)
        draft.entry, draft.earlier = entry, None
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
