"""Finds the state that is this trainer's own. A run may train several models, and a restart may leave some out."""

from __future__ import annotations

import itertools
import os
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from trainwire._agent.protocol.events import JobCheckpoint, Source
from trainwire._agent.worker.session import Session
from trainwire._background import Notify
from trainwire.torch._progress.checkpoints import CheckpointSeries
from trainwire.torch._progress.recovery import ProgressOptions, next_serial
from trainwire.torch._progress.transfer import HeldRecords, RecordCodec, RecordLabel, StateTransfer
from trainwire.torch._store_group import StoreGroup

NOTE_METRIC = "trainer"
_FIRST_SERIAL = 1 << 32  # above those of `Progress`
_WORTH_EXACTNESS_S = 60.0

_groups = itertools.count()
_taken: set[int] = set()


@dataclass(frozen=True)
class Training:
    """What is known of one before it is set up."""

    settings: dict[str, str]  # by name. State that was made with others is never taken.
    stage: str  # what tells it from others with these settings, such as its folder. It may hold the time.
    given: str  # the checkpoint from which the script asks to resume


class Note(msgspec.Struct, frozen=True):
    """What can be read of a state without loading it."""

    settings: dict[str, str] = {}
    stage: int = 0
    step: int = 0
    time: float = 0.0
    is_finished: bool = False
    given: str = ""  # the name of the checkpoint that training first began from
    written: str = ""  # the name of the newest that the job had written itself
    trackers: dict[str, Any] = {}
    run_id: str = ""

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


class MemoryPlan(NamedTuple):
    large: RecordLabel  # the record with the weights
    own: RecordLabel  # the one with this rank's small state
    is_own_ranks: bool = True


class Search:
    """Every rank makes one, and waits for the others. All come to the same answer."""

    def __init__(
        self,
        training: Training,
        options: ProgressOptions | None,
        session: Session | None,
        codec: RecordCodec,
        warn: Notify,
    ) -> None:
        """With `options`, the script has asked by a callback, and its trainings are told apart by their order."""
        self.source: Source = "start"
        self.note: Note | None = None
        self.plan: MemoryPlan | None = None
        self.job_checkpoint = ""  # to resume from instead
        self.memory: tuple[HeldRecords, StateTransfer] | None = None
        self._session, self._codec, self._warn = session, codec, warn
        self._directory = options and options.directory
        self._is_asked_for = options is not None
        self.group = StoreGroup(f"trainer{next(_groups)}", is_needed=bool(session or self._directory))
        self.training = Training(*self.group.gather(tuple(vars(training).values()), tuple[dict[str, str], str, str])[0])
        self.stage = checksum(self.training.stage)
        self._others: list[Note] = []
        if options:
            self._look(next_serial())
        else:
            key = checksum(self.training.settings)
            later = (checksum(key, self.stage, number) for number in itertools.count())
            serials = (_FIRST_SERIAL + one for one in itertools.chain([key], later))
            _taken.add(next(serial for serial in serials if serial not in _taken and self._look(serial)))
        self._weigh_jobs_own()
        if not (self.note or self.job_checkpoint or options):
            self._tell_of_other_settings()

    def _look(self, serial: int) -> bool:
        """Returns False if that place is another training's."""
        session, group = self._session, self.group
        self.serial, self.source, self.note, self.plan = serial, "start", None, None
        name = "" if self._is_asked_for else f"trainer-{serial - _FIRST_SERIAL:08x}"
        self.series = CheckpointSeries(session, self._directory, group, serial, self._codec.meshes, self._warn, name)
        is_taken = False
        if session and session.spec.may_restart:
            if self.memory:
                self.memory[1].close()
            held = HeldRecords(session.held_memory, self._codec, serial, session.spec.attempt, self._warn, not name)
            self.memory = held, (transfer := StateTransfer(session.spec, group, held, self._codec))
            is_taken = transfer.last_attempt == session.spec.attempt  # by an earlier process of this command
            self.plan = None if is_taken else choose_plan(transfer.labels, group.rank, group.size)
            self._others = [msgspec.json.decode(note, type=Note) for note in held.other_notes]
        if self.plan:
            self.source = "memory" if self.plan.large.kind == "whole" else "snapshot"
            self.note = msgspec.json.decode(self.plan.own.note, type=Note)
            self.note = group.gather(self.note, Note)[0]
        elif (metrics := self.series.newest_metrics()) is not None:
            self.source, self.note = "checkpoint", msgspec.json.decode(metrics.get(NOTE_METRIC, "{}"), type=Note)
        is_taken |= bool(self.note and self.note.is_finished and self.note.stage != self.stage)
        return self._is_asked_for or not is_taken

    def _weigh_jobs_own(self) -> None:
        """Ours is exact, so it wins unless the job's own checkpoint is much later, or the user has chosen that."""
        note, given = self.note, os.path.basename(self.training.given.rstrip("/"))
        newest: JobCheckpoint | None = self._session.spec.job_checkpoint if self._session else None
        if newest and newest.serial == self.serial and newest.is_resumable and not self._is_anothers(newest):
            is_later = note is None or (newest.step > note.step and newest.time > note.time + _WORTH_EXACTNESS_S)
            if self.group.gather(is_later, bool)[0]:
                self.job_checkpoint = os.fsdecode(newest.path)
        is_new_run = note is not None and self.source == "checkpoint" and note.run_id != self._run_id
        is_chosen = is_new_run and note is not None and bool(note.time) and given not in ("", note.given, note.written)
        if self.job_checkpoint or is_chosen:
            self.source, self.note, self.plan = "start", None, None
            self._others.clear()

    def _is_anothers(self, checkpoint: JobCheckpoint) -> bool:
        """With no note, nothing shows that its training was unfinished."""
        return checkpoint.stage != self.stage and not self.note

    @property
    def _run_id(self) -> str:
        return self._session.spec.run_id if self._session else ""

    def _tell_of_other_settings(self) -> None:
        if self.group.rank:
            return
        stored = [msgspec.json.decode(one[NOTE_METRIC], type=Note) for one in self.series.metrics_of_others()]
        now = self.training.settings
        for other in [note for note in (*stored, *self._others) if not note.is_finished][-1:]:
            names = [name for name in now if other.settings.get(name) != now[name]]
            if changes := [f"{name} was {other.settings.get(name)} and is {now[name]}" for name in names]:
                self._warn(f"the state of step {other.step} is not resumed, since {', and '.join(changes[:3])}")


def checksum(*values: object) -> int:
    return zlib.crc32(ascii(values).encode())


def choose_plan(held: Collection[RecordLabel], rank: int, world_size: int) -> MemoryPlan | None:
    """The latest point of which there are the weights and every rank's own state. A label's `updates` numbers it."""
    plans: list[tuple[tuple[int, bool, int], MemoryPlan]] = []
    for large in sorted(held, key=lambda label: (label.attempt, -label.rank, label.slot)):
        is_whole = large.kind == "whole"
        if not is_whole and (large.kind, large.rank) != ("snapshot", 0):
            continue
        for point in {large.updates, large.earlier_step} - {-1}:
            parts = [
                label
                for label in held
                if (label.kind, label.updates, label.world_size)
                == ("own" if is_whole else "snapshot", point, large.world_size)
                and (is_whole or label.attempt == large.attempt)  # two attempts need not agree on a step's bits
            ]
            by_rank = {label.rank: label for label in sorted(parts, key=lambda label: (label.attempt, label.slot))}
            is_same_size = large.world_size == world_size
            if len(by_rank) == large.world_size and (is_same_size or large.is_shared):
                own = by_rank[rank if is_same_size else 0]
                plan = MemoryPlan(large if large.is_shared else own, own, is_same_size)
                plans.append(((point, is_whole, len(plans)), plan))
    return max(plans, key=lambda one: one[0])[1] if plans else None
