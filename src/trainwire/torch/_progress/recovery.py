"""Chooses and loads the state to go on from, for `Progress`, and passes its steps on."""

from __future__ import annotations

import itertools
import linecache
import os
import secrets
import sys
import time
import traceback
import zlib
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from trainwire._agent.protocol import events
from trainwire._agent.worker.session import own_session
from trainwire._run.config import check_count
from trainwire.torch._progress.checkpoints import Checkpointer, CheckpointSeries, parse_interval
from trainwire.torch._progress.data import StepSeeds
from trainwire.torch._progress.memory import InMemoryState
from trainwire.torch._progress.objects import LOOP_NUMBERS, StatefulObjects, ValueChanges, Values, with_values
from trainwire.torch._progress.plain_values import LoopNumbers
from trainwire.torch._progress.serialization import Meshes
from trainwire.torch._progress.state import LoopExit, LoopPosition, Origin, RunHistory, TrainingState
from trainwire.torch._progress.steps import StepReplay, StepTracker, replicating_models
from trainwire.torch._progress.transfer import RecordCodec, RestoredState, from_memory
from trainwire.torch._store_group import StoreGroup

_serials = itertools.count()
_current: Recovery | None = None


class ProgressOptions(NamedTuple):
    save_every: int | timedelta | None
    snapshot_every: int
    directory: Path | None


def check_options(save_every: object, snapshot_every: int, directory: str | os.PathLike[str] | None) -> ProgressOptions:
    return ProgressOptions(
        parse_interval(save_every),
        check_count("Progress(snapshot_every={!r})", snapshot_every, 1),
        None if directory is None else Path(directory).expanduser().absolute(),
    )


def next_serial() -> int:
    """Numbers the script's `Progress` objects and callbacks."""
    return next(_serials)


def warn(text: str) -> None:
    say(f"warning: {text}")


def say(text: str) -> None:
    if session := own_session():
        session.link.send(events.Said(text))
    else:
        print(f"trainwire: {text}", file=sys.stderr)


class Recovery:
    """Making one finds the state to go on from, and `attach` loads it. Every rank does both, and waits for the rest."""

    seeds: StepSeeds

    def __init__(self, options: ProgressOptions, meshes: Meshes) -> None:
        global _current
        if _current:
            _current.close()
        self._options = options
        self._session = session = own_session()
        self._run_id = session.spec.run_id if session else ""
        self._origin = _origin()
        self._codec = RecordCodec(session.spec.state_key if session else secrets.token_bytes(), meshes)
        self._found = found = self._find(meshes)
        self._source: events.Source = found.source if found else "start"
        self.mark = found.state.mark if found else None  # the one to go on from
        # After a restart, the script is the one that made the state.
        self._is_restart = bool(found and (found.source != "checkpoint" or found.state.run_id == self._run_id != ""))
        self.is_resized = bool(found and found.state.world_size != self._group.size)
        if found and self.is_resized:
            position = found.state.mark.position
            is_begun = position.item > 0 or found.state.is_past_mark
            self.mark = found.state.mark._replace(position=position._replace(is_resized=is_begun))
        if self.mark:  # or a peer's bytes could reach a checkpoint unread, where they are trusted
            is_own = self._source == "checkpoint"
            own, data = (self._codec.refreeze(part, is_own) for part in (self.mark.own, self.mark.data))
            self.mark = self.mark._replace(own=own, data=data)
        self._first_step = self.mark.position.step if self.mark else 0

    @property
    def replayed(self) -> LoopPosition | None:
        """The last step that runs again only in order to be finished."""
        return self._steps.replay.updated.position if self._steps.replay else None

    def attach(self, objects: StatefulObjects) -> None:
        global _current
        found, self._found, group = self._found, None, self._group  # or it would be a second copy for good
        state = found.state if found else None
        self._objects = objects
        self.numbers = LoopNumbers()
        objects.loop_numbers = self.numbers.state_dict
        self._is_announced = self._has_advanced = False
        self._done_before: int | None = None  # the steps that an earlier run made, until this one makes another
        self.seeds = StepSeeds(objects.generators)
        self._changes = changes = ValueChanges(objects, {}, self.refuse, self._tell)
        saves, saved_at = (state.saves, state.saved_at) if state else (0, time.time())
        history = RunHistory(group.size, self._run_id, self._origin, saves, saved_at, changes.given, changes.edits)
        models = replicating_models(objects, group.size)
        self._steps = steps = StepTracker(objects, models, history, self._codec.freeze, self.mark)
        if found:
            self._load(found)
        changes.note_loaded()
        history.seeds = self._meet_peers()
        steps.keep_gradient_orders(state.gradient_orders if state else ())
        every, is_loaded = self._options.save_every, self._source == "checkpoint"
        self._checkpointer = Checkpointer(
            self._series, every, self._session, group, steps, self._tell, self._first_step, is_loaded
        )
        if self._memory:
            self._memory.start(steps, self._options.snapshot_every, found.label if found else None)
        if steps.keeps_marks:
            steps.buffers.look_for_constants()
        steps.go_on_from(self.mark)
        _current = self

    def begin_training(self) -> None:
        """As the first loop begins. The script may have set a rate since it made its `Progress`."""
        edits = self._changes.in_edits(may_overrule=not self._is_restart)
        if edits and self.mark and (self.is_resized or not self._is_restart):
            self._put_into_mark(edits)
            self._steps.go_on_from(self.mark)

    def begin_epoch(self) -> None:
        if self._checkpointer.final:
            self._checkpointer.final.begin_epoch()

    def load_small_state(self, is_last: bool = False) -> None:
        """Again just before the first step, since the top of an epoch's loop has run once more."""
        if self.mark:
            self._objects.load_settings(self.mark.settings)
            self._objects.load_own(own := self.thaw(self.mark.own) or {})
            self.numbers.load_state_dict(own.get(LOOP_NUMBERS, {}), is_last)
            self._steps.buffers.load(self.mark.buffers)

    def thaw(self, frozen: bytes) -> Any:
        return self._codec.thaw(frozen, is_own=self._source == "checkpoint") if frozen else None

    def begin_step(self, position: LoopPosition) -> None:
        """It may be called again for the same step, to keep later small state."""
        self._announce()
        if self._done_before is not None and position.step >= self._done_before:
            self._done_before = None
        if self._memory:
            self._memory.held.note_reached(position.step)
        if self._checkpointer.final:
            self._checkpointer.final.begin_step()
        if self._steps.begin_step(position):
            if not self._has_advanced and position.step > self._first_step:
                self._note_advance()
            if self._memory:
                self._memory.snapshot_if_due(position)
            self._checkpointer.save_if_due(position)

    def note_data(self, state: object) -> None:
        """What this rank needs, beside the position, to go on after the step that is under way."""
        self._steps.data = self._codec.freeze(state)
        if self._memory:
            self._memory.note_data(self._steps.data)

    def end_step(self, step: int) -> None:
        self._steps.end_step(step)

    def end_loop(self, how: LoopExit = "left") -> None:
        """The script may now change the weights, or destroy its process group."""
        self._steps.end_loop(is_between_steps=how == "finished")
        if how == "failed":
            self.note_broken_step()
        if self._memory:
            self._memory.await_copy()

    def note_broken_step(self) -> None:
        if _current is self and self._checkpointer.final:
            self._checkpointer.final.note_broken_step()

    def end_training(
        self, how: LoopExit, after: LoopPosition | None = None, loop: int = 0, may_follow: bool = False
    ) -> None:
        """When an outermost loop ends. `after`: where a longer one would go on, unless its last step is unfinished.

        `may_follow`: the script may make one such loop for each epoch. Their checkpoints can then wait for its end.
        """
        if _current is not self:  # it has failed before it was attached, or is closed
            return
        if after:
            self._announce()
            self._steps.finish_replay()
        self._checkpointer.after_loop(loop, how, after, may_follow)
        if how != "failed" and not (may_follow and loop):
            self._say_if_nothing_was_trained(may_refuse=how == "finished")

    def refuse(self, reason: str) -> None:
        """A restart goes on, since nobody is there to put it right. It differs only if the script itself does."""
        if not self._is_restart:
            raise ValueError(
                f"Progress cannot go on from step {self._first_step}: {reason}. Put it back to go on, or give the run "
                "another name or directory to start afresh."
            )
        self._tell(f"{reason}. Progress goes on from its state as that is.")

    def warn(self, text: str) -> None:
        warn(text)

    def close(self) -> None:
        """The script has made another."""
        global _current
        _current = None
        self._checkpointer.close()
        self._steps.updates.close()
        self.numbers.leave()
        self.end_loop()
        if self._memory:
            self._memory.close()

    def _find(self, meshes: Meshes) -> RestoredState | None:
        serial, session, directory = next_serial(), self._session, self._options.directory
        self._group = group = StoreGroup(serial, is_needed=bool(session or directory))
        self._series = CheckpointSeries(session, directory, group, serial, meshes, self.warn)
        self._memory = memory = InMemoryState(session, group, self._codec, serial, self.warn) if session else None
        if memory and (found := from_memory(memory.transfer, group.rank, group.size)):
            return found
        state = self._series.load()
        is_anothers, goes_back = map(all, zip(*group.gather(self._judge(state), tuple[bool, bool]), strict=True))
        if is_anothers:
            if memory:
                memory.transfer.close()
            return self._find(meshes)
        if not state:
            return None
        state = state._replace(saved_at=time.time())
        return _at_last_step(state) if goes_back else RestoredState(state, "checkpoint")

    def _judge(self, checkpoint: TrainingState | None) -> tuple[bool, bool]:
        """Whether it is another `Progress`'s, and whether to go back to the last step of its loop.

        After a restart, a script may leave out a stage that it has finished. And going back lets a `break` end the
        loop there again, as it must if the same script is run again.
        """
        if not (checkpoint and checkpoint.ending and checkpoint.origin):
            return False, False
        is_restart = checkpoint.run_id == self._run_id != ""
        is_rerun = checkpoint.ending == "left" and checkpoint.origin.script == self._origin.script
        is_anothers = is_restart and checkpoint.origin.call_site != self._origin.call_site
        return is_anothers, checkpoint.earlier_mark is not None and (is_restart or is_rerun)

    def _load(self, found: RestoredState) -> None:
        state = self._with_changes(found.state)
        self._objects.load_large(state.large)
        if found.goes_back:
            state = state._replace(updated=state.updated._replace(changed=tuple(self._objects.sample_untrained())))
        if not self._is_restart:
            self._done_before = state.steps_done
        if state.is_past_mark:
            self._steps.replay = StepReplay(state, found.buffers_after, self._steps)
        self._steps.updates.count = state.mark.updates
        self.load_small_state()
        if self._group.rank < len(state.seeds):
            self.seeds.adopt(state.seeds[self._group.rank])

    def _with_changes(self, state: TrainingState) -> TrainingState:
        """With the values that the script has changed since, which go into `self.mark` too."""
        self._changes.edits.update(state.edits or {})
        if self._is_restart and not self.is_resized:
            return state
        states = state.mark.settings | (self.thaw(state.mark.own) or {}) | self._objects.other_large(state.large)
        if not (values := self._changes.in_arguments(state.given, states, only_settings=self._is_restart)):
            return state
        self._put_into_mark(values)
        return state._replace(large=state.large | with_values(self._objects.other_large(state.large), values))

    def _put_into_mark(self, values: Values) -> None:
        assert self.mark
        own = self._codec.freeze(with_values(self.thaw(self.mark.own), values)) if self.mark.own else b""
        self.mark = self.mark._replace(settings=with_values(self.mark.settings, values), own=own)

    def _meet_peers(self) -> list[tuple[int, ...]]:
        """Returns their seeds. Afterwards every rank has its state, so nobody calls any more."""
        if self._memory:
            self._memory.open_mirror()
        gathered = self._group.gather((self._first_step, self.seeds.first), tuple[int, tuple[int, ...]])
        if self._memory:
            self._memory.transfer.close()
        steps, seeds = zip(*gathered, strict=True)
        if min(steps) < max(steps):
            raise RuntimeError(
                f"Progress: some ranks would go on at step {min(steps)}, and others at {max(steps)}. Does every host "
                "see the checkpoints?"
            )
        return list(seeds)

    def _tell(self, text: str) -> None:
        """What all ranks would say."""
        if self._group.rank == 0:
            self.warn(text)

    def _say_if_nothing_was_trained(self, may_refuse: bool) -> None:
        """Or the old model would pass for one that was trained with the new values."""
        step, self._done_before = self._done_before, None
        if step and may_refuse and (changed := self._changes.changed_settings):
            self.refuse(f"the script has changed {changed}, and the loop has no step left to make with that")
        elif step:
            self._tell(
                f"Progress's loop had ended at step {step}, so this run has trained nothing in it. To start afresh, "
                "give the run another name or directory."
            )

    def _note_advance(self) -> None:
        self._has_advanced = True
        if self._session and self._group.rank == 0:
            self._session.link.send(events.Advanced())

    def _announce(self) -> None:
        if self._is_announced or self._group.rank:
            return
        self._is_announced = True
        step, memory = self._first_step, self._memory
        attempt = self._session.spec.attempt if self._session else 0
        kept = self.replayed.step + 1 if self.replayed else step
        reached = memory.transfer.reached if memory else None
        steps_lost = None if reached is None else max(0, reached - kept)
        seconds: float | None = None
        if attempt == 0 and not self.mark:
            steps_lost, seconds = 0, 0.0
        elif attempt and self.mark:
            seconds = max(0.0, time.time() - self.mark.time)
        every = memory.snapshot_every if memory else 0
        if self._session:
            self._session.link.send(events.Resumed(step, self._source, steps_lost, seconds, every))
        elif self.mark:
            say(f"resumed at step {step} from {self._series.directory}")


def _at_last_step(state: TrainingState) -> RestoredState:
    """Of a loop that has ended. That step runs again with its update skipped."""
    assert state.earlier_mark
    last_step = state.earlier_mark.position
    more = state.mark.position.step - 1 - last_step.step  # where gradients are accumulated
    samples = last_step.samples_after + more * (last_step.samples_after - last_step.samples)
    last_step = last_step._replace(step=last_step.step + more, item=last_step.item + more, samples_after=samples)
    back = state._replace(mark=state.earlier_mark, updated=state.updated._replace(position=last_step))
    return RestoredState(back, "checkpoint", goes_back=True)


def _origin() -> Origin:
    files, lines = {}, []
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("trainwire._agent."):  # what lies above depends on how the worker was started
            break
        if not module.startswith("trainwire."):
            files[frame.f_code.co_filename] = linecache.getlines(frame.f_code.co_filename)
            lines.append((frame.f_code.co_name, line))
    script = (sys.argv[1:], list(files.values()))
    return Origin(zlib.crc32(ascii(script).encode()), zlib.crc32(ascii(lines).encode()))
