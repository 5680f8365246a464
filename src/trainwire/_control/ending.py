"""Lets an attempt's workers exit in their own time, and judges how they did."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection

from trainwire._control.crew import Crew
from trainwire._control.failures import Failure, root_cause, to_fault
from trainwire._control.health.preemption import SIGTERM_S
from trainwire._control.policy import Fault
from trainwire._engines.base import Notify
from trainwire._net.explain.words import ranks
from trainwire._worker import events

CLEAN_EXIT = events.Exited(0, False)
_EXIT_S = 60.0

# Hears the workers until a condition holds, or for so many seconds. Says whether it held.
Pump = Callable[[Callable[[], bool], float], bool]


class Ending:
    """A script's threads and exit handlers are part of its work, as under torchrun. A function's ends as it returns."""

    def __init__(self, crew: Crew, is_script: bool, pump_until: Pump, notify: Notify) -> None:
        self.exits: dict[int, Failure] = {}
        self._crew = crew
        self._is_script = is_script
        self._pump_until = pump_until
        self._notify = notify
        self._all = frozenset(range(len(crew.host_of_rank)))

    def release(self, has_failed: Callable[[], bool]) -> None:
        """Once all have returned. Raises a Fault if a script then crashes."""
        with contextlib.suppress(Fault):  # a host that is lost now takes nothing with it
            self._await_exits(has_failed)
        if crashes := [exit for exit in self.exits.values() if exit.event != CLEAN_EXIT]:
            # A framework may abort as it shuts down, merely because a peer has left first.
            if self._is_script and not root_cause(crashes).is_echo:
                raise to_fault(crashes)
            self._notify("warning, after its work was done: " + str(to_fault(crashes)).partition("\n")[0])

    def interrupt(self, returned: Collection[int]) -> None:
        """After Ctrl-C, a script may save on its way out."""
        if not self._is_script:
            return
        for rank in self._all:
            if rank not in returned:
                self._crew.tell(rank, events.Interrupt())
            self._crew.tell(rank, events.Release())
        with contextlib.suppress(Fault):
            if not self._pump_until(self._have_all_exited, 1.0):
                self._notify(f"the script has {SIGTERM_S:.0f} s to end; Ctrl-C again ends it now")
                self._pump_until(self._have_all_exited, SIGTERM_S)

    def terminate(self, finished: Collection[int | None]) -> None:
        """After a rank of a script has failed: it ends as Python would, and the others get SIGTERM."""
        for rank in self._all:
            if rank not in finished:
                self._crew.tell(rank, events.Terminate())
            self._crew.tell(rank, events.Release())
        with contextlib.suppress(Fault):
            if not self._pump_until(self._have_all_exited, 3.0):
                late = ranks(self._all - self.exits.keys())
                self._notify(f"the script has failed; waiting up to {SIGTERM_S:.0f} s for {late} to end")
                self._pump_until(self._have_all_exited, SIGTERM_S)

    def _have_all_exited(self) -> bool:
        return self.exits.keys() == self._all

    def _await_exits(self, has_failed: Callable[[], bool]) -> None:
        for rank in self._all:
            self._crew.tell(rank, events.Release())
        started, patience = time.monotonic(), _EXIT_S / 4
        while not self._pump_until(lambda: has_failed() or self._have_all_exited(), patience):
            late = ranks(self._all - self.exits.keys())
            if not self._is_script and time.monotonic() - started >= _EXIT_S:
                self._notify(f"ending {late}: a thread or exit handler still ran after {_EXIT_S:.0f} s")
                return
            self._notify(f"waiting for the threads and exit handlers of {late}")
            patience *= 3
