"""Takes an attempt's reports to stored checkpoints and to the user's callbacks."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

from trainwire._control.background import in_background
from trainwire._control.callbacks import call_hook
from trainwire._control.courier import Courier
from trainwire._control.crew import Crew
from trainwire._control.ledger import Ledger, Row
from trainwire._control.setting import Setting
from trainwire._errors import ControllerError
from trainwire._net.explain.words import ranks
from trainwire._storage.checkpoint import Checkpoint, checkpoint_at
from trainwire._storage.checkpoints import share_folder
from trainwire._storage.files import Manifest, manifest_totals
from trainwire._storage.index import Entry
from trainwire._worker.events import Reported, Share

_MENTION_EVERY_S = 30.0


@dataclass(frozen=True)
class _Receipt:
    """What a worker's upload waits for."""

    rank: int
    number: int
    report: int


class Keeper:
    def __init__(self, setting: Setting, crew: Crew, courier: Courier, staging: Path) -> None:
        self.ledger = Ledger(len(crew.host_of_rank))
        self.last_stored: Row | None = None
        self.on_row: Callable[[Row], None] = lambda row: None
        self._setting = setting
        self._crew = crew
        self._courier = courier
        self._staging = staging
        self._pulls: dict[_Receipt, futures.Future[Manifest]] = {}
        self._receipts: list[_Receipt] = []
        self._queue: deque[Row] = deque()
        self._mention_at = 0.0
        self._commit: futures.Future[tuple[Entry, list[Entry]]] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._pulls or self._commit)

    @property
    def is_uploading(self) -> bool:
        return self.is_busy or any(None in row.shares.values() for row in self.ledger.checkpoints.values())

    def has_dealt_with(self, reports: int) -> bool:
        """Whether every checkpoint among the first so many reports is stored or dropped."""
        waiting = [*self.ledger.checkpoints, *(row.index for row in self._queue if row.shares)]
        return all(index >= reports for index in waiting)

    def add(self, rank: int, report: Reported) -> None:
        try:
            self.ledger.add(rank, report)
        except ValueError as error:
            raise ControllerError(str(error), error) from None

    def receive(self, rank: int, number: int, share: Share) -> None:
        receipt = _Receipt(rank, number, share.report)
        if share.storage_error:
            raise self._cannot_store(self._setting.run.path, OSError(share.storage_error))
        if share.folder:
            host, target = self._crew.host_of_rank[rank], share_folder(self._staging, share.report, rank)
            self._pulls[receipt] = in_background(
                self._courier.pull, host, os.fsdecode(share.folder), share.stock, target
            )
        else:
            self.ledger.receive(rank, share.report, share.manifest)
            self._receipts.append(receipt)

    def tick(self) -> None:
        for receipt in [receipt for receipt, pull in self._pulls.items() if pull.done()]:
            self._finish_pull(receipt, self._pulls.pop(receipt))
        self._queue.extend(self.ledger.take_whole())
        while self._queue and self._is_stored(self._queue[0]):
            self._finish_row(self._queue.popleft())
        # A worker waits for no peer, but it does wait for the storage, which it could otherwise outrun.
        storing = self._queue[0].index if self._queue else None
        for receipt in [receipt for receipt in self._receipts if storing is None or receipt.report < storing]:
            self._receipts.remove(receipt)
            self._crew.answer(receipt.rank, receipt.number, None)

    def close(self) -> None:
        """Stores what is whole, however the attempt ended. The storage's own time limits end the wait."""
        self._courier.cancel()
        self._pulls.clear()
        self.tick()
        while self._commit:
            futures.wait([self._commit], 1)
            self.tick()

    def _finish_pull(self, receipt: _Receipt, pull: futures.Future[Manifest]) -> None:
        error = pull.exception()
        if isinstance(error, ControllerError):
            raise self._cannot_store(self._setting.run.path, error.controller_failure)
        self.ledger.receive(receipt.rank, receipt.report, None if error else pull.result())
        if error:
            self._crew.answer(receipt.rank, receipt.number, OSError(str(error)))
        else:
            self._receipts.append(receipt)

    def _is_stored(self, row: Row) -> bool:
        """Starts storing its checkpoint, if it has one."""
        if row.shares and not row.is_spoiled and not self._commit:
            if absent := self._absent_shards(row):
                self._set_aside(row, absent)
            else:
                self._commit, self._mention_at = in_background(self._store, row), time.monotonic() + _MENTION_EVERY_S
        if self._commit and time.monotonic() >= self._mention_at:
            self._mention_at += _MENTION_EVERY_S
            self._setting.recorder.notify(f"still storing a checkpoint in {self._setting.run.place}")
        return not self._commit or self._commit.done()

    def _absent_shards(self, row: Row) -> list[int]:
        """Ranks that returned before this report, and whose files of last time no other rank has given."""
        given = {name for manifest in row.shares.values() for name in manifest or ()}
        before = self.last_stored.shares if self.last_stored else {}
        return [rank for rank, files in before.items() if rank not in row.reports and not given.issuperset(files or ())]

    def _set_aside(self, row: Row, absent: list[int]) -> None:
        row.is_spoiled = True
        target = self._setting.run.path / f"incomplete-{secrets.token_hex(4)}"
        share_folder(self._staging, row.index, 0).parent.rename(target)
        self._setting.recorder.notify(
            f"warning: {ranks(absent)} returned without a share of the last checkpoint, so it does not count; "
            f"the other ranks' files are in {target}"
        )

    def _finish_row(self, row: Row) -> None:
        checkpoint = self._record(row, self._commit) if self._commit else None
        if row.is_spoiled:
            shutil.rmtree(share_folder(self._staging, row.index, 0).parent, ignore_errors=True)
        self.on_row(row)
        if self._setting.config.callbacks:
            metrics = [row.reports[rank].metrics for rank in sorted(row.reports)]
            call_hook(self._setting.context, "after_report", metrics=metrics, checkpoint=checkpoint)

    def _store(self, row: Row) -> tuple[Entry, list[Entry]]:
        setting = self._setting
        order = sorted(row.shares, reverse=True)  # so that the lowest rank wins a clash
        shares = {share_folder(self._staging, row.index, rank): row.shares[rank] or {} for rank in order}
        keep = setting.config.checkpoint_config
        stored = setting.run.checkpoints.commit(shares, row.name, row.metrics, keep, setting.inputs.metadata)
        with contextlib.suppress(OSError):  # the checkpoint is safe, and the log goes again with the next
            setting.run.publish()
        return stored

    def _record(self, row: Row, commit: futures.Future[tuple[Entry, list[Entry]]]) -> Checkpoint:
        self._commit, run = None, self._setting.run
        if error := commit.exception():
            raise self._cannot_store(run.place, error)
        entry, removed = commit.result()
        self._setting.recorder.checkpoint_stored(entry, row.index, manifest_totals(entry.files)[1], removed)
        self.last_stored = row
        return checkpoint_at(run.checkpoints.store.place_of(entry))

    def _cannot_store(self, place: object, error: BaseException) -> ControllerError:
        while len(self._queue) > bool(self._commit):  # one that is being stored still finishes
            self._queue.pop()
        self.ledger = Ledger(0)
        cause = getattr(error, "strerror", None) or error
        return ControllerError(f"Cannot store a checkpoint in {place}: {cause}. Earlier checkpoints are intact.", error)
