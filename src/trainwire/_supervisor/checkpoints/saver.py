"""Takes an attempt's reports to stored checkpoints and to the user's callbacks. Files move only in the background."""

from __future__ import annotations

import contextlib
import math
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Set
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from trainwire._background import in_background
from trainwire._errors import ControllerError
from trainwire._net.explain.words import ranks
from trainwire._protocol.events import Reported, Share
from trainwire._storage.checkpoint import Checkpoint, checkpoint_at
from trainwire._storage.checkpoints import share_folder
from trainwire._storage.files import Manifest, manifest_totals
from trainwire._storage.stores import LocalStore
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.callbacks import call_hook
from trainwire._supervisor.checkpoints.aligner import ReportAligner, Row
from trainwire._supervisor.checkpoints.transfer import FileTransfer
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.lifecycle.state import Storage

_MENTION_EVERY_S = 30.0
_CALLBACKS_S = 0.1  # at a time, so that the loop still hears signals


class _Upload(NamedTuple):
    rank: int
    number: int  # of the question whose answer the worker waits for
    report: int


class CheckpointSaver:
    def __init__(
        self, context: RunContext, agents: Agents, transfer: FileTransfer, staging: Path, wake: Callable[..., None]
    ) -> None:
        self.aligner = ReportAligner(len(agents.host_of_rank))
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
        self._pulls: dict[_Upload, Future[Manifest]] = {}
        self._arrived: list[_Upload] = []
        self._queue: deque[Row] = deque()
        self._commit: Future[Checkpoint | None] | None = None
        self._commit_began = self._mention_at = 0.0

    @property
    def is_sending(self) -> bool:
        """To remote storage, whose client has time limits of its own."""
        return self._commit is not None and not self._is_local

    @property
    def first_unstored(self) -> float:
        return min([*self.aligner.checkpoints, *(row.index for row in self._queue if row.shares)], default=math.inf)

    def status(self, failed: Set[int | None]) -> Storage:
        aligner = self.aligner
        is_writing = self._commit is not None and self._is_local
        is_due = any(None in row.shares.values() for row in aligner.checkpoints.values())
        is_busy = bool(self._pulls or self._queue)
        return Storage(
            stored=self._stored,
            was_warned=any(report.after_notice for report in self._last_stored.reports.values()),
            reports=max(aligner.made.values(), default=0),
            first_unstored=self.first_unstored,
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
        upload = _Upload(rank, number, share.report)
        if share.storage_error:
            raise self._cannot_store(self._context.run.path, OSError(share.storage_error))
        if share.folder:
            host, target = self._agents.host_of_rank[rank], share_folder(self._staging, share.report, rank)
            self._pulls[upload] = in_background(self._transfer.pull, host, share.folder, share.stock, target)
            self._pulls[upload].add_done_callback(self._wake)
        else:
            self.aligner.receive(rank, share.report, share.manifest, share.in_place)
            self._arrived.append(upload)

    def tick(self, is_hurried: bool) -> None:
        """`is_hurried`: the driver must end soon, so callbacks hear only of checkpoints."""
        for upload in [upload for upload, pull in self._pulls.items() if pull.done()]:
            self._finish_pull(upload, self._pulls.pop(upload))
        if not self._has_given_up:
            self._queue.extend(self.aligner.take_whole())
        deadline, self.is_behind = time.monotonic() + _CALLBACKS_S, False
        while self._queue and not self.is_behind and self._is_stored(self._queue[0]):
            self._finish_row(self._queue.popleft(), is_hurried)
            self.is_behind = bool(self._queue) and time.monotonic() >= deadline
        if self.is_behind:
            self._wake(None)
        # A worker waits for no peer, but it does wait for the storage, which it could otherwise outrun.
        storing = self._queue[0].index if self._queue else math.inf
        for upload in [upload for upload in self._arrived if upload.report < storing]:
            self._arrived.remove(upload)
            self._agents.answer(upload.rank, upload.number, None)

    def give_up(self) -> None:
        """After the storage or a callback has failed. A checkpoint that is being stored still finishes."""
        self._has_given_up = True
        while len(self._queue) > bool(self._commit):
            self._queue.pop()

    def _finish_pull(self, upload: _Upload, pull: Future[Manifest]) -> None:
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
        if row.shares and not self._commit:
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
        self.on_row(row)
        if self._context.config.callbacks and not self._has_given_up and (checkpoint or not is_hurried):
            metrics = [report.metrics for _, report in sorted(row.reports.items()) if not report.is_automatic]
            if metrics:
                call_hook(self._context.public, "after_report", metrics=metrics, checkpoint=checkpoint)

    def _store(self, row: Row) -> Checkpoint | None:
        context, run, folder = self._context, self._context.run, share_folder(self._staging, row.index, 0).parent
        if row.is_spoiled:
            shutil.rmtree(folder, ignore_errors=True)
            return None
        if absent := self._absent_shards(row):
            context.recorder.notify(
                f"warning: {ranks(absent)} returned without a share of the last checkpoint, so it does not count; "
                f"the other ranks' files are in {folder.rename(run.path / f'incomplete-{secrets.token_hex(4)}')}"
            )
            return None
        details = (row.metrics, context.config.checkpoint_config, context.inputs.metadata, row.validation)
        if row.in_place:
            entry, removed = run.checkpoints.adopt(_name_in_place(row), *details)
        else:
            order = sorted(row.shares, reverse=True)  # so that the lowest rank wins a clash
            shares = {share_folder(self._staging, row.index, rank): row.shares[rank] or {} for rank in order}
            entry, removed = run.checkpoints.commit(shares, row.name, *details)
        context.recorder.checkpoint_stored(entry, row.index, manifest_totals(entry.files)[1], removed)
        with contextlib.suppress(OSError):  # the checkpoint is safe, and the log goes again with the next
            run.publish()
        return checkpoint_at(run.checkpoints.store.place_of(entry))

    def _absent_shards(self, row: Row) -> list[int]:
        """Ranks that returned before this report, and whose files of last time no other rank has given."""
        given = {name for manifest in row.shares.values() for name in manifest or ()}
        before = self._last_stored.shares
        return [rank for rank, files in before.items() if rank not in row.reports and not given.issuperset(files or ())]

    def _cannot_store(self, place: object, error: BaseException) -> ControllerError:
        cause = getattr(error, "strerror", None) or error
        return ControllerError(f"Cannot store a checkpoint in {place}: {cause}. Earlier checkpoints are intact.", error)


def _name_in_place(row: Row) -> str:
    name, *others = sorted(set(row.in_place.values()))
    if others:
        raise ValueError(f"ranks have stored it in two folders, {name!r} and {others[0]!r}, and must name one")
    if sent := row.shares.keys() - row.in_place.keys():
        raise ValueError(f"{ranks(sent)} gave files to upload, while the others used NO_UPLOAD or checkpoint_upload_fn")
    return name
