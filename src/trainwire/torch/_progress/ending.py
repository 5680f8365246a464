"""The last checkpoint, however training ends: with its loop, by a `break` or an exception, or by Ctrl-C.

It is written only if all ranks end at the same place, and no rank waits for ever to learn that.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Literal

import torch

from trainwire._agent.worker.link import signal_main_thread
from trainwire._agent.worker.threads import start_thread
from trainwire._background import Notify
from trainwire.torch._progress.objects import Objects, are_same, sample
from trainwire.torch._progress.replay import LastMark
from trainwire.torch._progress.state import Mark, State
from trainwire.torch._progress.team import Team
from trainwire.torch._progress.updates import Updates

# finished: the loop ran out. left: by `break` or `return`. failed: by an exception, or nobody can tell how.
How = Literal["finished", "left", "failed"]

# How long a rank waits for the others. They may be waiting for it, in a collective.
_AFTER_FAILURE_S = 2.0
_IN_STEP_S = 10.0
_BETWEEN_STEPS_S = 60.0
_ALL_COME_S = 1800.0

_NEXT_STEP_S = 5.0  # how long Ctrl-C is put off
_SHARE_OF_TIME = 0.02


class LastCheckpoint:
    def __init__(
        self,
        team: Team,
        objects: Objects,
        updates: Updates,
        last: LastMark,
        save: Callable[[State], None],
        warn: Notify,
        may_restart: bool,
    ) -> None:
        """`may_restart`: a failure leads to another attempt, which gets the state from memory, and sooner."""
        self._team = team
        self._objects = objects
        self._updates = updates
        self._last = last
        self._save = save
        self._warn = warn
        self._may_restart = may_restart
        self._interruption = Interruption(team)
        self._thread = (os.getpid(), threading.get_ident())
        self._is_needed = self._is_deferred = self._has_failed = self._is_step_broken = False
        self._end: tuple[Mark, list[torch.Tensor]] | None = None  # with a sample of the weights there
        self._epochs = 0
        self._step_began, self._longest_step_s = time.monotonic(), 0.0
        self._not_before = 0.0

    def begin_epoch(self) -> None:
        if self._team.size > 1:
            self._epochs = self._team.count(f"epochs/{self._team.rank}", 1)

    def begin_step(self) -> None:
        now = time.monotonic()
        self._step_began, self._longest_step_s = now, max(self._longest_step_s, now - self._step_began)
        self._is_needed, self._end = True, None
        self._is_deferred = self._has_failed = self._is_step_broken = False
        self._interruption.put_off()

    def note_broken_step(self) -> None:
        self._is_step_broken = True

    def stop_if_interrupted(self, step: int) -> None:
        """At a mark."""
        if self._interruption.is_due(step):
            try:
                self._try("interrupted", _IN_STEP_S + 2 * self._longest_step_s)
            finally:
                self._is_needed = False
                self._interruption.end()
            raise KeyboardInterrupt

    def after_loop(self, loop: int, how: How, end: Mark | None, may_follow: bool) -> None:
        """Without an `end`, a later run first finishes the last step. `may_follow`: many such loops may."""
        if self._thread != (os.getpid(), threading.get_ident()):  # the garbage collector has closed the loop
            return
        self._interruption.is_saving = True
        try:
            self._end = end and (end, sample(self._objects.trained.values()))
            self._has_failed = how == "failed"
            self._save_after_loop(f"end/{loop}", how, may_follow)
        except KeyboardInterrupt:
            self._is_needed, self._interruption.is_pending = False, True
        if self._interruption.end():
            if how == "finished":
                raise KeyboardInterrupt
            start_thread(functools.partial(_interrupt_after, 0.05))  # a generator that is being closed cannot raise

    def at_exit(self, has_failed: bool) -> None:
        """For what was put off, and for a loop whose generator the script still holds."""
        if self._thread[0] != os.getpid():
            return
        if self._is_needed and not (has_failed and (self._has_failed or self._awaits_restart)):
            self._is_step_broken |= has_failed and not self._last.is_between_steps
            self._has_failed, self._interruption.is_saving = has_failed, True
            patience_s = _AFTER_FAILURE_S if has_failed else _ALL_COME_S if self._is_deferred else _BETWEEN_STEPS_S
            self._try("exit", patience_s)
            if self._is_needed:
                self._give_up("not all ranks have come to the end")
        self._is_needed = False
        self._interruption.end()

    @property
    def _awaits_restart(self) -> bool:
        return self._may_restart and not self._interruption.has_come

    def _save_after_loop(self, name: str, how: How, may_follow: bool) -> None:
        if not self._is_needed or (how == "failed" and self._awaits_restart):
            if not self._is_step_broken:
                with contextlib.suppress(RuntimeError):  # the store has gone with its host
                    self._team.decline(name)
            return
        if may_follow and self._team.decide(name, time.monotonic() < self._not_before):
            self._is_deferred = True
            return
        patience_s = (_BETWEEN_STEPS_S if self._last.is_between_steps else _IN_STEP_S) + 2 * self._longest_step_s
        if how == "failed":
            patience_s = _AFTER_FAILURE_S
        elif how == "finished" and not may_follow:  # or others may have more batches, and need this rank for them
            patience_s = _ALL_COME_S
        began = time.monotonic()
        self._try(name, patience_s)
        self._not_before = began + (time.monotonic() - began) / _SHARE_OF_TIME

    def _try(self, name: str, patience_s: float) -> None:
        """It raises no error, since the script may be about to save its model itself."""
        try:
            outcome = self._team.meet(name, self._place(), patience_s, self._has_peer_gone_on)
            if outcome == "apart":
                self._give_up("the ranks have left their loop at different steps")
            elif outcome == "met":
                self._is_needed = False
                self._save_if_whole()
        except Exception as error:
            self._is_needed = False
            self._warn(f"Progress has written no last checkpoint: {error}")

    def _save_if_whole(self) -> None:
        state, problem = None, ""
        try:
            state = self._whole_state()
        except Exception as error:
            problem = str(error) or type(error).__name__
        if problem := max(self._team.gather(problem, str)):
            self._give_up(problem)
        elif state:
            self._save(state)

    def _whole_state(self) -> State:
        self._updates.collectives.confirm()
        if self._updates.is_under_way:
            raise RuntimeError("an optimizer was in the middle of its update")
        if self._end:
            end, weights = self._end
            if not are_same(weights, sample(self._objects.trained.values())):
                raise RuntimeError("the script has put other weights into the model since its last step")
            return self._last.state_after(end)
        state = self._last.state()
        # Only an optimizer says when it has finished its change.
        if self._is_step_broken and (state.updated.changed or (state.large and not self._objects.optimizers)):
            raise RuntimeError("the last step failed while it may have been changing weights")
        return state

    def _place(self) -> str:
        mark = self._end[0] if self._end else self._last.mark
        assert mark
        updated = self._last.position.step if self._updates.count > mark.updates else None
        # After a failure, a collective that only some ranks have begun would keep their GPUs waiting.
        begun = self._updates.collectives.count() if self._has_failed else 0
        return repr((mark.position.step, mark.position.inner_loop, self._updates.count, updated, begun))

    def _has_peer_gone_on(self) -> bool:
        return any(self._team.count(f"epochs/{rank}") > self._epochs for rank in range(self._team.size))

    def _give_up(self, reason: str) -> None:
        self._is_needed = False
        if not self._has_failed or self._interruption.has_come:  # or the error says more
            self._warn(f"Progress has written no last checkpoint: {reason}")


class Interruption:
    """Puts Ctrl-C off until a step at which all ranks can save. A handler of the script's own is left alone."""

    def __init__(self, team: Team) -> None:
        self.has_come = self.is_pending = self.is_saving = False
        self._team = team
        self._pid = os.getpid()
        self._is_listening = False

    def put_off(self) -> None:
        if not (self._is_listening or self.has_come) and threading.current_thread() is threading.main_thread():
            self._is_listening = True
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, self._note)

    def is_due(self, step: int) -> bool:
        if self.is_pending:
            self.is_saving = self._team.all_ask("interrupted", step)
        return self.is_pending and self.is_saving

    def end(self) -> bool:
        """Returns whether the script has yet to get its KeyboardInterrupt."""
        if signal.getsignal(signal.SIGINT) == self._note and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.default_int_handler)
        was_pending, self.is_pending, self.is_saving, self._is_listening = self.is_pending, False, False, False
        return was_pending

    def _note(self, number: int, frame: object) -> None:
        if self.has_come or os.getpid() != self._pid:
            self.is_pending = False
            raise KeyboardInterrupt
        self.has_come = self.is_pending = True
        start_thread(self._insist)

    def _insist(self) -> None:
        time.sleep(_NEXT_STEP_S)
        if self.is_pending and not self.is_saving:
            signal_main_thread(signal.SIGINT)


def _interrupt_after(seconds: float) -> None:
    time.sleep(seconds)
    signal_main_thread(signal.SIGINT)
