"""Follows one training of a library on one rank, and puts its state back after a restart."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from msgspec.structs import replace

from trainwire._agent.protocol import events
from trainwire._agent.worker.session import own_session
from trainwire.torch._progress.checkpoints import DeferredInterrupt, SaveSchedule
from trainwire.torch._progress.objects import ValueChanges, are_same, with_values
from trainwire.torch._progress.recovery import ProgressOptions, say, warn
from trainwire.torch._progress.state import Bookmark, LastUpdate, LoopPosition, TrainingState
from trainwire.torch._progress.steps import (
    GradientOrder,
    ModuleBuffers,
    NcclErrorCheck,
    UpdateTracker,
    replicating_models,
)
from trainwire.torch._progress.transfer import RecordCodec, RecordLabel, RecordMirror
from trainwire.torch._trainers import upgrade
from trainwire.torch._trainers.data import DataPlace, without_generators
from trainwire.torch._trainers.objects import TrainedObjects
from trainwire.torch._trainers.points import (
    AFTER_UPDATE,
    AT_END,
    BEFORE_STEP,
    Memory,
    Point,
    Snapshots,
    SurvivorRecords,
)
from trainwire.torch._trainers.search import NOTE_METRIC, Note, Search, Training

_AFTER_FAILURE_S = 2.0


class Loop(Protocol):
    """What only the library's adapter knows."""

    def state_dict(self) -> dict[str, Any]:
        """This rank's own. It is copied at once."""

    def load_state_dict(self, state: dict[str, Any], shared: Any) -> None: ...

    def shared_state(self) -> Any:
        """What all ranks have alike, and is too large to record at each step. It must not change later."""

    def trackers(self) -> dict[str, Any]:
        """Plain values by which their runs go on."""


class ChangedSettingsError(ValueError):
    pass


class TrainerRecovery:
    """Making one finds the state, `attach` reads it, and `restore` loads it. Every rank does all three."""

    def __init__(self, training: Training, options: ProgressOptions | None) -> None:
        self._session = session = own_session()
        self._options = options
        self._codec = RecordCodec(session.spec.state_key if session else secrets.token_bytes(), {})
        self._search = search = Search(training, options, session, self._codec, warn)
        self._group = search.group
        self.found, self.job_checkpoint = search.note, search.job_checkpoint
        self.target: LoopPosition | None = None  # the point to go on from, until it is restored
        self.has_notice = False  # of a pre-emption, for which it has saved
        first = self.found.given if self.found else os.path.basename(search.training.given.rstrip("/"))
        written, run_id = self.found.written if self.found else "", session.spec.run_id if session else ""
        self._note = Note(search.training.settings, search.stage, given=first, written=written, run_id=run_id)
        self._state: TrainingState | None = None
        self._own: dict[str, Any] = {}  # the state's parts, thawed
        self._shared: Any = None
        self._survivor: SurvivorRecords | None = None
        self._snapshots: Snapshots | None = None
        self._updates: UpdateTracker | None = None
        self._mirrors: list[RecordMirror] = []
        self._interruption = DeferredInterrupt(self._group)
        self._position: LoopPosition | None = None
        self._last: Point | None = None
        self._pending: Point | None = None  # the one after the update that is under way
        self._count = self._saves = 0
        self._is_attached = self._is_announced = self._has_advanced = self._has_checkpoint = False

    @property
    def is_rank_zero(self) -> bool:
        return self._group.rank == 0

    @property
    def is_from_memory(self) -> bool:
        return self._search.plan is not None

    @property
    def saves_on_notice(self) -> bool:
        return self._can_save

    def forget_state(self) -> None:
        self._search.source, self._search.plan, self.found = "start", None, None

    def attach(
        self,
        objects: TrainedObjects,
        loop: Loop,
        data: DataPlace,
        wrapped: torch.nn.Module,
        fixed: Mapping[str, object],
        sees_updates: bool,
    ) -> None:
        """`fixed`: see `ValueChanges`. `sees_updates`: the adapter can enter its loop just after an update."""
        self._objects, self._loop, self._data = objects, loop, data
        self._codec.meshes.update(objects.meshes)
        self._models = replicating_models(objects, self._group.size, list(wrapped.modules())[:2])
        self._buffers = ModuleBuffers([model.module for model in self._models] or objects.modules.values())
        self._changes = ValueChanges(objects, fixed, self._refuse, self._tell)
        self._note = replace(self._note, trackers=loop.trackers())
        try:
            self._read()
        except ChangedSettingsError as error:
            if self._options:
                raise ValueError(
                    f"Progress cannot go on: {error}. Put it back to go on, or give the run another name or "
                    "directory to start afresh."
                ) from None
            self._tell(f"training starts afresh, since {error}")
            self._state = self.target = None
        orders = self._state.gradient_orders if self._state else []
        self._orders = [GradientOrder(model, order) for model, order in zip(self._models, [*orders, ()], strict=False)]
        self._start(sees_updates)
        self._is_attached = True

    @property
    def saved_loop(self) -> dict[str, Any]:
        """Until `restore`, the `Loop`'s state at the target."""
        loop: dict[str, Any] = self._own["loop"]
        return loop

    @property
    def saved_data(self) -> dict[str, Any] | None:
        """None where the place has to be worked out from the target."""
        return self._own.get("data")

    def go_to_data(self, make: Callable[[], Iterator[Any]], item: int, is_first_pass: bool) -> Iterator[Any]:
        """Returns the pass's iterator, whose next batch is `item`."""
        state = self.saved_data or without_generators(item, item)
        batches = self._data.repeat(state, make, is_first_pass)
        for _ in range(self._data.taken, item):
            next(batches, None)
        self._data.taken = item
        return batches

    def restore(self) -> None:
        """At the target."""
        state, target, own = self._state, self.target, self._own
        assert state and target
        self._objects.load_large(state.large)
        self._objects.load_settings(state.mark.settings)
        self._buffers.load(state.mark.buffers)
        # Whether DDP sends rank 0's buffers at the next pass. A sanity check after the restart has turned that off.
        for model, syncs in zip(self._models, own.get("syncs", ()), strict=False):
            model.require_forward_param_sync = syncs
        self._loop.load_state_dict(own["loop"], self._shared)
        if self.saved_data:
            self._data.load_generators(self.saved_data)
        self._count, self._saves = state.mark.updates - 1, state.saves
        self._announce(target.step + (target.part == AFTER_UPDATE), state.mark.time)
        self._state = self.target = self._shared = None
        self._own = {}
        if target.part == AFTER_UPDATE:  # or a second fault before the next step would have no point to go back to
            self._position = target
            self._before_update(is_made=True)
            self.after_update()

    def before_step(self, step: int, epoch: int) -> None:
        """No gradients are pending, and the step's batches have yet to be fetched."""
        began = time.monotonic()
        self._position = position = LoopPosition(step, epoch=epoch, part=BEFORE_STEP, item=self._data.taken)
        self._count += 1
        self._note_step(step)
        point = None
        if (self._survivor and self._survivor.is_on) or self._options:
            with self._keeping_training():
                self._last = point = self._point(position)
                if self._survivor and self._survivor.is_on:
                    self._survivor.record(point, began)
                    self._survivor.reach(point, time.monotonic())
        if self._snapshots and self._snapshots.is_due(step):
            with self._keeping_training():
                began = time.monotonic()
                self._collectives.confirm()
                self._snapshots.take_beside_training(point or self._point(position), self._snapshot_at, began)
        is_due, is_interrupted = self._schedule.is_due(step, self._saved_at), self._interruption.is_due(step)
        if self._is_last_chance() or is_due or is_interrupted:
            self._save(point or self._point(position), is_last=not is_due)
        if is_interrupted:
            self._last = None
            self._interruption.end()
            raise KeyboardInterrupt

    def after_update(self) -> None:
        """Once all that belongs to the update is done, such as a scaler's part."""
        if (point := self._pending) and self._survivor:
            began, self._pending = time.monotonic(), None
            mark = point.mark._replace(settings=self._objects.settings())
            self._last = point._replace(mark=mark, sample=self._objects.sample())
            self._survivor.reach(self._last, began)

    def finish(self, step: int, epoch: int) -> None:
        """The loop has made its last step, and has done what follows that."""
        if not self._position:  # it has only been restored
            self._note_advance()
            return
        self._count += 1
        self._note_step(step)
        self._note = replace(self._note, is_finished=True)
        began, position = time.monotonic(), LoopPosition(step, epoch=epoch, part=AT_END, item=self._data.taken)
        if self._snapshots and self._snapshots.is_due_at_end():
            with self._keeping_training():
                self._snapshots.take(self._point(position), self._snapshot_at, began)()
        # An earlier checkpoint must not pass for all that there is.
        is_kept = bool(self._options.save_every) if self._options else self._has_checkpoint
        if self._is_last_chance() or is_kept:
            self._save(self._point(position), is_last=True)
        self._last = None

    def fail(self, error: BaseException) -> None:
        """The loop has raised. The process may be gone before it is told to leave its state."""
        if not self._is_attached or self.target:
            return
        spec = self._session.spec if self._session else None
        awaits_restart = bool(spec and not 0 <= spec.max_restarts <= spec.attempt) and isinstance(error, Exception)
        if self._survivor and isinstance(error, Exception | SystemExit):
            self._survivor.stop_waiting()
            self._survivor.hold(is_last=False)
        is_wanted = isinstance(error, KeyboardInterrupt) or (self._options and self._options.save_every)
        if is_wanted and not (awaits_restart or self.has_notice) and self._last and self._can_save:
            with contextlib.suppress(RuntimeError, OSError):  # a peer has gone, and with it perhaps the store
                self._save_if_all_agree(self._last)

    def close(self) -> None:
        if self._updates:
            self._updates.close()
        for mirror in self._mirrors:
            mirror.close()
        if self._search.memory:
            self._search.memory[1].close()
        if self._session and self._is_attached:
            self._session.link.hold_state = None
            self._session.preemption.stop_polling()
        self._search.series.finish()
        if self._interruption.end():
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def saving(self, path: str, step: int, is_resumable: bool, best: Callable[[], Sequence[str]]) -> Iterator[None]:
        """Around the library's writing of a checkpoint of the job's own."""
        search = self._search
        where = os.fsencode(os.path.abspath(path))
        checkpoint = events.JobCheckpoint(where, search.serial, search.stage, step, time.time(), is_resumable)
        is_told = bool(self._session and self._session.spec.state_key) and "://" not in path
        if self._session and is_told:
            self._session.link.send(events.Saving(checkpoint, is_done=False))
        yield
        self._note = replace(self._note, written=os.path.basename(path))
        if self._session and is_told:
            kept = tuple(os.fsencode(os.path.abspath(one)) for one in best() if one)
            self._session.link.send(events.Saving(checkpoint, is_done=True, best=kept))

    def _read(self) -> None:
        search, codec = self._search, self._codec
        if search.plan and search.memory:
            transfer, (large, own, _) = search.memory[1], search.plan
            state: TrainingState = transfer.read_whole(large) if large.is_shared else transfer.read(large)
            if large.kind == "whole":
                mark = state.mark if state.mark.updates == own.updates else state.earlier_mark
                assert mark
                state = state._replace(mark=transfer.read(own)._replace(settings=mark.settings, data=mark.data))
            elif own != large:
                state = transfer.read(own)._replace(large=state.large)
        elif search.source == "checkpoint" and (stored := search.series.load()):
            state, self._has_checkpoint = stored, True
        else:
            return
        is_own, mark = search.source == "checkpoint", state.mark
        self._shared = codec.thaw(mark.data, is_own) if mark.data else None
        if upgrade.is_old(state):
            state, loop, self._shared = upgrade.upgraded(state, self._shared)
            self._own = {"loop": loop}
        else:
            self._own = codec.thaw(mark.own, is_own)
        if state.world_size != self._group.size:
            if self._objects.engine or self._objects.has_optimizer_by_rank:
                raise ChangedSettingsError(f"the state is that of {state.world_size} workers")
            self._tell("the number of workers has changed, so the rest of this epoch may repeat or miss samples")
            self._own.pop("data", None)
            state = state._replace(gradient_orders=[])
        self._is_restart = search.source != "checkpoint" or state.run_id == self._note.run_id != ""
        values = self._changes.in_arguments(state.given, state.mark.settings, only_settings=True)
        self._state = state._replace(mark=state.mark._replace(settings=with_values(state.mark.settings, values)))
        self.target = state.mark.position

    def _start(self, sees_updates: bool) -> None:
        session, search, group = self._session, self._search, self._group
        step = self.target.step if self.target else 0
        self._collectives = NcclErrorCheck()
        obstacle = search.series.obstacle(bool(self._models))
        self._can_save = bool(session or search.series.directory) and not obstacle
        every = self._options.save_every if self._options and self._can_save else None
        self._schedule, self._saved_at = SaveSchedule(every, group, step), time.time()
        self._buffers.look_for_constants()
        if obstacle:
            self._tell(f"no state is kept for a later run: {obstacle}")
        if session and self._can_save:
            session.preemption.put_off_sigterm()
        if session and search.memory and self._collectives.can_be_confirmed:
            held, transfer = search.memory
            label = RecordLabel("own", search.serial, session.spec.attempt, group.size, group.rank, 0)
            memory = Memory(held, self._codec, label, group, warn)
            self._open_mirrors(2 if self._models else 1)  # or a snapshot would hold the records up
            mirrors = [*self._mirrors, None, None]
            fixed_pace = self._options and self._options.snapshot_every
            self._snapshots = Snapshots(memory, mirrors[0], self._objects, bool(self._models), fixed_pace, step)
            if self._models:
                self._updates = UpdateTracker(self._objects.optimizers.values())
                self._survivor = SurvivorRecords(memory, mirrors[1], self._objects, self._updates, self._state_at)
                self._updates.before_each = self._before_update if sees_updates else bool
                session.link.hold_state = self._survivor.hold
            session.link.send(events.KeepsState())
            group.gather(None, None)  # now every rank has its state, and has made its calls
            transfer.close()
            held.keep_only(search.plan.own.updates if search.plan and self.target else None)
        if not self._options and session and not session.spec.attempt and not group.rank:
            how = "a fault, " if self._snapshots else ""
            say(f"after {how}a pre-emption or a stop, this job resumes where it was (off with --no-auto-resume)")

    def _open_mirrors(self, count: int) -> None:
        assert self._search.memory
        try:
            self._mirrors = [mirror for _ in range(count) if (mirror := self._search.memory[1].open_mirror())]
        except (OSError, EOFError) as error:
            warn(f"rank {self._group.rank} keeps no copy of its own state on another host: {error}")

    def _before_update(self, is_made: bool = False) -> None:
        survivor = self._survivor
        if self.target or not (survivor and survivor.is_on and self._position):
            return
        began = time.monotonic()
        self._count += 1
        with self._keeping_training():
            item = self._position.item if is_made else self._data.latest_fetch
            self._pending = self._point(self._position._replace(part=AFTER_UPDATE, item=item), is_whole=False)
            survivor.record(self._pending, began)
        if survivor.is_on:
            survivor.await_peers()

    def _point(self, position: LoopPosition, is_whole: bool = True) -> Point:
        syncs = [model.require_forward_param_sync for model in self._models]
        own = self._codec.freeze({"loop": self._loop.state_dict(), "data": self._data.state_dict(), "syncs": syncs})
        settings = self._objects.settings() if is_whole else {}
        mark = Bookmark(position, time.time(), self._count, settings, own, self._buffers.read(), b"")
        note = replace(self._note, step=position.step, time=mark.time).encode()
        is_sampled = is_whole and (self._survivor or self._options) and not (self._codec.meshes or self._objects.engine)
        return Point(mark, self._loop.shared_state(), note, self._objects.sample() if is_sampled else [])

    def _state_at(self, point: Point, with_large: bool = True) -> TrainingState:
        mark = point.mark._replace(data=self._codec.freeze(point.shared))
        return TrainingState(
            world_size=self._group.size,
            large=self._objects.large() if with_large else {},
            mark=mark,
            earlier_mark=None,
            updated=LastUpdate(mark.position, mark.updates + (mark.position.part == AFTER_UPDATE), ()),
            seeds=[],
            gradient_orders=[order.order for order in self._orders],
            saves=self._saves,
            saved_at=self._saved_at,
            run_id=self._note.run_id,
            given=self._changes.given,
        )

    def _snapshot_at(self, point: Point) -> TrainingState:
        return self._state_at(point, with_large=not (self._models and self._group.rank))

    def _is_last_chance(self) -> bool:
        preemption = self._session.preemption if self._session and self._can_save else None
        if not preemption or self.has_notice or not preemption.poll():
            return False
        self.has_notice = True
        return True

    def _save(self, point: Point, is_last: bool) -> None:
        self._collectives.confirm_together()
        if not self._search.series.may_save(self._objects.are_finite()):
            self._saved_at = time.time()
            return
        self._saves, self._saved_at, self._has_checkpoint = self._saves + 1, time.time(), True
        state = self._snapshot_at(point)
        self._search.series.save(state, bool(self._models), is_last, {NOTE_METRIC: point.note})

    def _save_if_all_agree(self, point: Point) -> None:
        is_current = bool(point.sample) and are_same(point.sample, self._objects.sample())
        place = repr((point.mark.updates, is_current))
        if self._group.meet("failed", place, _AFTER_FAILURE_S, bool) == "met" and is_current:
            self._save(point, is_last=True)

    def _note_step(self, step: int) -> None:
        self._announce(step, None)
        if self._search.memory:
            self._search.memory[0].note_reached(step)
        if self._can_save:
            self._interruption.put_off(for_whole_steps=True)
        if step > self._first_step:
            self._note_advance()
            self._buffers.leave_constants_out()
        for order in self._orders:
            order.stop_watching_if_known()

    def _note_advance(self) -> None:
        if not self._has_advanced and self._session and self.is_rank_zero:
            self._session.link.send(events.Advanced())
        self._has_advanced = True

    def _announce(self, step: int, made_at: float | None) -> None:
        """`step`: the first that is to be made."""
        if self._is_announced:
            return
        self._is_announced, self._first_step, search = True, step, self._search
        source: events.Source = search.source if made_at else "script" if step else "start"
        if self.is_rank_zero and self._session:
            reached = search.memory[1].reached if search.memory else None
            lost = None if reached is None else max(0, reached - step)
            seconds = max(0.0, time.time() - made_at) if made_at and self._session.spec.attempt else None
            self._session.link.send(events.Resumed(step, source, lost, seconds, 0))
        elif self.is_rank_zero and made_at:
            say(f"resumed at step {step} from {search.series.directory}")

    @contextlib.contextmanager
    def _keeping_training(self) -> Iterator[None]:
        """State that cannot be kept must not end a job that would train without us."""
        try:
            yield
        except Exception as error:
            self._collectives.confirm()
            if self._snapshots or self._survivor:
                warn(f"rank {self._group.rank} keeps no more state for a restart: {error}")
            if self._survivor:
                self._survivor.give_up()
            self._snapshots = self._pending = None

    def _refuse(self, reason: str) -> None:
        """A restart goes on, since nobody is there to put it right."""
        if not self._is_restart:
            raise ChangedSettingsError(reason)
        self._tell(f"{reason}. Training goes on from its state as that is.")

    def _tell(self, text: str) -> None:
        if self.is_rank_zero:
            warn(text)
