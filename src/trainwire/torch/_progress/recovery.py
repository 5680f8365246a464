"""What `Progress` and the callbacks do as a worker starts, and around each step."""

from __future__ import annotations

import atexit
import itertools
import os
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from trainwire._agent.protocol import events
from trainwire._agent.worker.session import own_session
from trainwire._run.config import check_count
from trainwire.torch._progress.buffers import Buffers
from trainwire.torch._progress.changes import Changes, Values, with_values
from trainwire.torch._progress.checkpoints import Checkpoints
from trainwire.torch._progress.ending import How, LastCheckpoint
from trainwire.torch._progress.handover import Handover
from trainwire.torch._progress.objects import Objects
from trainwire.torch._progress.packing import Meshes
from trainwire.torch._progress.position import Position
from trainwire.torch._progress.records import HeldRecords, Label, NoRoomError, Records
from trainwire.torch._progress.replay import LastMark, Replay
from trainwire.torch._progress.replicas import GradientOrder, replicating_models
from trainwire.torch._progress.restore import Found, from_memory
from trainwire.torch._progress.schedule import Schedule, parse_interval
from trainwire.torch._progress.seeds import Seeds
from trainwire.torch._progress.snapshots import Snapshots
from trainwire.torch._progress.state import Mark, State, Updated
from trainwire.torch._progress.survivor import Survivor
from trainwire.torch._progress.team import Team
from trainwire.torch._progress.updates import Updates

_serials = itertools.count()
_current: Recovery | None = None


class Options(NamedTuple):
    save_every: int | timedelta | None
    snapshot_every: int
    directory: Path | None


def check_options(save_every: object, snapshot_every: int, directory: str | os.PathLike[str] | None) -> Options:
    return Options(
        parse_interval(save_every),
        check_count("Progress(snapshot_every={!r})", snapshot_every, 1),
        None if directory is None else Path(directory).expanduser().absolute(),
    )


class Recovery:
    """Making one finds the state to go on from, and `attach` loads it. Every rank does both, and waits for the rest."""

    seeds: Seeds

    def __init__(self, options: Options, meshes: Meshes, can_go_back: bool = True) -> None:
        global _current
        if _current:
            _current.close()
        serial, session = next(_serials), own_session()
        self._options = options
        self._session = session
        self._team = team = Team(serial, is_needed=bool(session or options.directory))
        self._records = Records(session.spec.state_key if session else secrets.token_bytes(), meshes)
        self._label = Label("whole", serial, session.spec.attempt if session else 0, team.size, team.rank, 0)
        self._checkpoints = Checkpoints(session, options.directory, team, serial, self.warn)
        self._is_sharded = bool(meshes)
        self._held: HeldRecords | None = None
        self._handover: Handover | None = None
        self._survivor: Survivor | None = None
        self._snapshots: Snapshots | None = None
        self._replay: Replay | None = None
        self._ending: LastCheckpoint | None = None
        self._run_id = session.spec.run_id if session else ""
        found = None
        if session:
            self._held = HeldRecords(session.held_memory, self._records, serial, session.spec.attempt, self.warn)
            self._handover = Handover(session.spec, team, self._held, self._records)
            session.link.send(events.KeepsState())
            found = from_memory(self._handover, team.rank, team.size, can_go_back)
        if not found and (state := self._checkpoints.load(meshes)):
            found = self._from_checkpoint(state._replace(saved_at=time.time()))
        self._found = found
        self._source: events.Source = found.source if found else "start"
        self.mark = found.state.mark if found else None  # the one to go on from
        # After a restart, the script is the one that made the state.
        self._is_restart = bool(found and (found.source != "checkpoint" or found.state.run_id == self._run_id != ""))
        self.is_resized = bool(found and found.state.world_size != team.size)
        if found and self.is_resized:
            position = found.state.mark.position
            is_begun = position.item > 0 or found.state.is_past_mark
            self.mark = found.state.mark._replace(position=position._replace(is_resized=is_begun))
        if self.mark:  # or a peer's bytes could reach a checkpoint unread, where they are trusted
            is_own = self._source == "checkpoint"
            own, data = (self._records.refreeze(part, is_own) for part in (self.mark.own, self.mark.data))
            self.mark = self.mark._replace(own=own, data=data)
        self._first_step = self.mark.position.step if self.mark else 0

    @property
    def replayed(self) -> Position | None:
        """The last step that runs again only in order to be finished."""
        return self._replay.updated.position if self._replay else None

    def attach(self, objects: Objects, fixed: Mapping[str, object] | None = None) -> None:
        """`fixed`: values of the script's with which the state stands or falls, by name."""
        global _current
        found, self._found, team = self._found, None, self._team  # or it would be a second copy for good
        state = found.state if found else None
        models = replicating_models(objects, team.size)
        self._objects = objects
        self._is_replicated = bool(models)
        self._buffers = Buffers([model.module for model in models] or objects.modules.values())
        self._updates = Updates(objects.optimizers.values())
        self._saves, self._saved_at = (state.saves, state.saved_at) if state else (0, time.time())
        self._data = self.mark.data if self.mark else b""
        self._marked: tuple[int, int] | None = None  # the updates and the step at the last mark
        self._is_announced = self._has_advanced = self._is_warned = False
        self.seeds = Seeds(objects.generators)
        self._changes = Changes(objects, fixed or {}, self.refuse, self._tell)
        self._last = LastMark(objects, self._updates, self._state_at)
        if found:
            self._load(found)
        self._changes.note_loaded()
        self._meet_peers()
        known = itertools.chain(state.gradient_orders if state else (), itertools.repeat([]))
        self._orders = [GradientOrder(model, order) for model, order in zip(models, known, strict=False)]
        self._can_save = self._check_saving()
        self._schedule = Schedule(self._options.save_every if self._can_save else None, team, self._first_step)
        if self._held:
            self._held.drop_unneeded(found.label if found else None)
            self._keep_in_memory(self._held, models)
        if self._can_save and self._options.save_every:
            self._prepare_last_checkpoint()
        if self._survivor or self._ending:
            self._buffers.look_for_constants()
            self._go_on_from_mark()
        _current = self

    def begin_training(self) -> None:
        """As the first loop begins. The script may have set a rate since it made its `Progress`."""
        edits = self._changes.in_edits(may_overrule=not self._is_restart)
        if edits and self.mark and (self.is_resized or not self._is_restart):
            self._put_into_mark(edits)
            self._go_on_from_mark()

    def begin_epoch(self) -> None:
        if self._ending:
            self._ending.begin_epoch()

    def load_small_state(self) -> None:
        """Again just before the first step, since the top of an epoch's loop has run once more."""
        if self.mark:
            self._objects.load_settings(self.mark.settings)
            self._objects.load_own(self.thaw(self.mark.own) or {})
            self._buffers.load(self.mark.buffers)

    def thaw(self, frozen: bytes) -> Any:
        return self._records.thaw(frozen, is_own=self._source == "checkpoint") if frozen else None

    def begin_step(self, position: Position) -> None:
        """It may be called again for the same step, to keep later small state."""
        self._announce()
        self._end_replay()
        self._updates.forget_failed()
        if self._held:
            self._held.note_reached(position.step)
        count, marked = self._updates.count, self._marked
        is_clean = not marked or count > marked[0] or position.step == marked[1] or not self._objects.optimizers
        if self._ending:
            self._ending.begin_step()
        if self._replay or not is_clean:
            self._last.begin_step(position, None)
            return
        self._marked = (count, position.step)
        if not self._has_advanced and position.step > self._first_step:
            self._note_advance()
        for order in self._orders:
            order.stop_watching_if_known()
        if self._survivor:
            mark = self._mark_at(position)
            self._survivor.record_mark(mark, self._last.begin_step(position, mark))
        elif self._ending:
            self._last.begin_step(position, self._mark_at(position, with_buffers=False), self._buffers.copy())
        if not marked or position.step > marked[1]:
            self._save_what_is_due(position)

    def note_data(self, state: object, is_forward_over: bool = False) -> None:
        """What this rank needs, beside the position, to go on after the step that is under way."""
        self._data = self._records.freeze(state)
        if self._survivor:
            self._survivor.note_data(self._data, is_forward_over)

    def end_step(self, step: int) -> None:
        if self._replay:
            self._replay.end_step(step)

    def end_loop(self, how: How = "left") -> None:
        """The script may now change the weights, or destroy its process group."""
        if self._survivor or self._ending:
            self._last.end_loop(is_between_steps=how == "finished")
        if how == "failed":
            self.note_broken_step()
        if self._snapshots:
            self._snapshots.await_copy()

    def note_broken_step(self) -> None:
        if self._ending:
            self._ending.note_broken_step()

    def end_training(self, how: How, after: Position | None = None, loop: int = 0, may_follow: bool = False) -> None:
        """When an outermost loop ends. `after`: where a longer one would go on, unless its last step is unfinished.

        `may_follow`: the script may make one such loop for each epoch. Their checkpoints can then wait for its end,
        but not those that need its process group.
        """
        if after:
            self._announce()
            if self._replay and self._replay.is_over:
                self._replay.put_back()
        if self._ending:
            end = self._mark_at(after) if after and self._last.mark else None
            self._ending.after_loop(loop, how, end, may_follow and not self._is_sharded)
        if how != "failed" and (self._is_sharded or self._options.directory):
            self._checkpoints.finish()

    def refuse(self, reason: str) -> None:
        """A restart goes on, since nobody is there to put it right. It differs only if the script itself does."""
        if not self._is_restart:
            raise ValueError(
                f"Progress cannot go on from step {self._first_step}: {reason}. Put it back to go on, or give the run "
                "another name to start afresh."
            )
        self._tell(f"{reason}. Progress goes on from its state as that is.")

    def warn(self, text: str) -> None:
        if self._session:
            self._session.link.send(events.Warned(text))
        else:
            print(f"trainwire: warning: {text}", file=sys.stderr)

    def close(self) -> None:
        """The script has made another."""
        global _current
        _current = None
        atexit.unregister(self._at_python_exit)
        self._at_exit(has_failed=False)
        self._ending = None
        self._checkpoints.finish()
        self._updates.close()
        self.end_loop()
        if self._survivor:
            self._survivor.close()
        if self._mirror:
            self._mirror.close()
        if self._session and self._held:
            self._session.link.hold_state = None
            self._held.drop_own()

    def _meet_peers(self) -> None:
        """Afterwards every rank has its state, so nobody calls any more."""
        handover, self._handover = self._handover, None
        self._reached = handover.reached if handover else None
        try:
            self._mirror = handover.open_mirror() if handover else None
        except (OSError, EOFError) as error:
            self._mirror = None
            self.warn(f"rank {self._team.rank} keeps no copy of its own state on another host: {error}")
        steps, seeds = zip(
            *self._team.gather((self._first_step, self.seeds.first), tuple[int, tuple[int, ...]]), strict=True
        )
        self._all_seeds = list(seeds)
        if handover:
            handover.close()
        if min(steps) < max(steps):
            raise RuntimeError(
                f"Progress: some ranks would go on at step {min(steps)}, and others at {max(steps)}. Does every host "
                "see the checkpoints?"
            )

    def _load(self, found: Found) -> None:
        state = self._with_changes(found.state)
        self._objects.load_large(state.large)
        if found.goes_back:
            state = state._replace(updated=state.updated._replace(changed=tuple(self._objects.sample_untrained())))
        if state.is_past_mark:
            after = found.buffers_after or self._buffers.read()
            self._replay = self._last.replay = Replay(state, after, self._objects, self._buffers, self._updates)
        self._updates.count = state.mark.updates
        self.load_small_state()
        if self._team.rank < len(state.seeds):
            self.seeds.adopt(state.seeds[self._team.rank])

    def _from_checkpoint(self, state: State) -> Found:
        """A restart goes back to the last step of a loop that has ended, so that a `break` ends it there again."""
        if not (state.earlier_mark and state.run_id == self._run_id != ""):
            return Found(state, "checkpoint")
        last_step = state.earlier_mark.position
        more = state.mark.position.step - 1 - last_step.step  # where gradients are accumulated
        samples = last_step.samples_after + more * (last_step.samples_after - last_step.samples)
        last_step = last_step._replace(step=last_step.step + more, item=last_step.item + more, samples_after=samples)
        back = state._replace(mark=state.earlier_mark, updated=state.updated._replace(position=last_step))
        return Found(back, "checkpoint", goes_back=True)

    def _with_changes(self, state: State) -> State:
        """With the values that the script has changed since, which go into `self.mark` too."""
        self._changes.edits = dict(state.edits or {})
        if self._is_restart and not self.is_resized:
            return state
        states = state.mark.settings | (self.thaw(state.mark.own) or {}) | self._objects.other_large(state.large)
        if not (values := self._changes.in_arguments(state.given, states, only_settings=self._is_restart)):
            return state
        self._put_into_mark(values)
        return state._replace(large=state.large | with_values(self._objects.other_large(state.large), values))

    def _put_into_mark(self, values: Values) -> None:
        assert self.mark
        own = self._records.freeze(with_values(self.thaw(self.mark.own), values)) if self.mark.own else b""
        self.mark = self.mark._replace(settings=with_values(self.mark.settings, values), own=own)

    def _go_on_from_mark(self) -> None:
        if self.mark:
            is_new = self._last.begin_step(self.mark.position, self.mark)
            if self._survivor:
                self._survivor.record_mark(self.mark, is_new)

    def _prepare_last_checkpoint(self) -> None:
        spec = self._session.spec if self._session else None
        may_restart = spec is not None and not 0 <= spec.max_restarts <= spec.attempt
        self._ending = LastCheckpoint(
            self._team, self._objects, self._updates, self._last, self._save_last, self._tell, may_restart
        )
        if self._session:
            self._session.at_end = self._at_exit
        else:
            atexit.register(self._at_python_exit)

    def _at_exit(self, has_failed: bool) -> None:
        if self._ending:
            self._ending.at_exit(has_failed)

    def _at_python_exit(self) -> None:
        self._at_exit(has_failed=hasattr(sys, "last_value"))

    def _tell(self, text: str) -> None:
        """What all ranks would say."""
        if self._team.rank == 0:
            self.warn(text)

    def _keep_in_memory(self, held: HeldRecords, models: Sequence[Any]) -> None:
        assert self._session
        self._session.preemption.put_off_sigterm()
        if not self._updates.collectives.can_be_confirmed:
            self._tell(
                "Progress keeps no state in memory, since this PyTorch does not say when NCCL has aborted a "
                "collective. Use PyTorch 2.7 or newer, or set TORCH_NCCL_ASYNC_ERROR_HANDLING=3."
            )
            return
        shared = (held, self._records, self._mirror, self._label)
        if not models:
            self._snapshots = Snapshots(self._options.snapshot_every, self._team, *shared, self.warn)
            self._updates.before_each = self._snapshots.await_copy
            return
        self._survivor = Survivor(self._last, self._buffers, self._updates, *shared)
        self._survivor.watch(models)
        self._session.link.hold_state = self._hold_state

    def _hold_state(self, is_last: bool) -> None:
        try:
            assert self._survivor
            self._survivor.hold(is_last)
        except NoRoomError:
            pass
        except Exception as error:
            self.warn(f"rank {self._team.rank} cannot keep its state for the restart: {error}")

    def _check_saving(self) -> bool:
        if self._session and not self._session.spec.state_key:
            cut_off, reason = self._team.gather(self._checkpoints.is_cut_off, bool), ""
            if self._is_sharded:
                reason = "for a sharded model, that needs TRAINWIRE_SECRET on every host"
            elif cut_off[0] or (any(cut_off) and not self._is_replicated):
                reason = "without DDP, that needs TRAINWIRE_SECRET on every host, or a shared disk"
            if reason:
                if self._options.save_every:
                    self._tell(f"Progress writes no checkpoints: {reason}")
                return False
        return bool(self._session or self._options.directory)

    def _save_what_is_due(self, position: Position) -> None:
        if self._snapshots:
            self._snapshots.take_if_due(position.step, lambda: self._state_at(self._mark_at(position)))
            if not self._objects.optimizers:  # then nothing tells when the weights change
                self._snapshots.await_copy()
        # A loop that asks is waited for until it has saved.
        is_noticed = bool(self._can_save and self._session and self._session.preemption.poll())
        is_last_chance = is_noticed and not self._is_warned
        self._is_warned |= is_last_chance
        if self._schedule.is_due(position.step, self._saved_at) or is_last_chance:
            self._save(self._state_at(self._mark_at(position)))
        if self._ending:
            self._ending.stop_if_interrupted(position.step)

    def _save(self, state: State, is_last: bool = False) -> None:
        self._saves, self._saved_at = self._saves + 1, time.time()
        state = state._replace(saves=self._saves, saved_at=self._saved_at)
        self._checkpoints.save(state, self._is_sharded, self._is_replicated, is_last)

    def _save_last(self, state: State) -> None:
        """Unless it is only the checkpoint that this run began with, whose last step has been run again."""
        if self._marked or self._source != "checkpoint":
            is_end = state.mark.position.step > self._last.position.step
            self._save(state if is_end else state._replace(earlier_mark=None), is_last=True)

    def _mark_at(self, position: Position, with_buffers: bool = True) -> Mark:
        settings, own = self._objects.settings(), self._objects.frozen_own(self._records.freeze)
        buffers = self._buffers.read() if with_buffers else b""
        self._updates.collectives.confirm()  # any of these may have come from one
        return Mark(position, time.time(), self._updates.count, settings, own, buffers, self._data)

    def _state_at(self, mark: Mark) -> State:
        updated, orders = Updated(mark.position, mark.updates, ()), [order.order for order in self._orders]
        history = (self._all_seeds, orders, self._saves, self._saved_at, self._run_id)
        given = (self._changes.given, self._changes.edits)
        return State(self._team.size, self._objects.large(), mark, None, updated, *history, *given)

    def _end_replay(self) -> None:
        if self._replay and self._replay.is_over:
            self._replay.put_back()
            self._replay = None

    def _note_advance(self) -> None:
        self._has_advanced = True
        self._buffers.leave_constants_out()
        if self._session and self._team.rank == 0:
            self._session.link.send(events.Advanced())

    def _announce(self) -> None:
        if self._is_announced or self._team.rank:
            return
        self._is_announced = True
        step = self._first_step
        kept = self._replay.updated.position.step + 1 if self._replay else step
        steps_lost = None if self._reached is None else max(0, self._reached - kept)
        seconds: float | None = None
        if self._label.attempt == 0 and not self.mark:
            steps_lost, seconds = 0, 0.0
        elif self._label.attempt and self.mark:
            seconds = max(0.0, time.time() - self.mark.time)
        every = self._options.snapshot_every if self._snapshots else 0
        if self._session:
            self._session.link.send(events.Resumed(step, self._source, steps_lost, seconds, every))
        elif self.mark:
            print(f"trainwire: resumed at step {step} from {self._options.directory}", file=sys.stderr)
