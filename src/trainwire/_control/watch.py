"""Follows the workers from their start to their exit."""

from __future__ import annotations

import time
from collections.abc import Callable, Set
from concurrent import futures

from trainwire._boot._trainwire_torch import ONE_WAY_DEADLINE_S
from trainwire._control.crew import Crew
from trainwire._control.failures import Failure, root_cause, to_error
from trainwire._control.recorder import Recorder
from trainwire._errors import TrainingFailedError
from trainwire._net.explain.verdict import Verdict
from trainwire._net.explain.words import ranks
from trainwire._worker import events
from trainwire._worker.agent import HostAgent
from trainwire._worker.pool import Heard
from trainwire._worker.specs import START_TIMEOUT_S

_POLL_S = 0.25
_SETTLE_S = 0.3
# How long to wait for the death behind a "connection reset", or for the rest of a checkpoint.
_SETTLE_AT_MOST_S = 3.0
_EXIT_S = 60.0
_NOTICE_EVERY_S = 30.0
_SILENT_HOST_S = 15.0


class Watch:
    def __init__(self, crew: Crew, recorder: Recorder, world_size: int, is_script: bool) -> None:
        self._is_script = is_script
        self._crew = crew
        self._recorder = recorder
        self._all = frozenset(range(world_size))
        self._loaded: set[int] = set()
        self._connected: set[int] = set()
        self._returned: set[int] = set()
        self._exited: set[int] = set()
        self._failures: dict[int | None, Failure] = {}
        self._polls: dict[int, tuple[futures.Future[Heard], float]] = {}
        self._silent: set[int] = set()

    def until_finished(self, verdict: Verdict) -> None:
        """Raises TrainingFailedError unless every worker's function returns."""
        self._await_start(self._loaded, "import the framework and the training code")
        if verdict.choice and verdict.choice.one_way and not self._failures:
            self._pump_until(lambda: self._failed_or(self._connected), ONE_WAY_DEADLINE_S)
            if self._connected != self._all:
                raise verdict.error()
        self._await_start(self._connected, "connect")

        self._pump_until(lambda: bool(self._failures or self._returned))
        patience = 2 * _NOTICE_EVERY_S
        while not self._pump_until(lambda: self._failed_or(self._returned), patience):
            self._recorder.notify(f"{ranks(self._returned)} finished; waiting for {ranks(self._all - self._returned)}")
            patience *= 2
        if self._failures:
            self._settle()
            raise to_error(list(self._failures.values()))
        self._await_exit()

    def _failed_or(self, reached: Set[int]) -> bool:
        return bool(self._failures) or reached == self._all

    def _await_start(self, reached: Set[int], purpose: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self._pump_until(lambda: self._failed_or(reached), min(_NOTICE_EVERY_S, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                raise TrainingFailedError(
                    f"After {START_TIMEOUT_S:g} s, {ranks(self._all - reached)} had yet to {purpose}."
                )
            self._recorder.notify(f"waiting for {ranks(self._all - reached)} to {purpose}")

    def _settle(self) -> None:
        def has_all_it_needs() -> bool:
            failed = {rank for rank in self._failures if rank is not None}
            unexplained = root_cause(list(self._failures.values())).is_echo
            more_to_come = unexplained or self._recorder.ledger.can_complete_without(failed)
            return not more_to_come or failed | self._returned == self._all

        self._pump_until(lambda: False, _SETTLE_S)
        self._pump_until(has_all_it_needs, _SETTLE_AT_MOST_S)

    def _await_exit(self) -> None:
        """Lets exit handlers run and files close."""
        for host in range(len(self._crew.hosts)):
            self._crew.engine.submit(host, HostAgent.release)
        started, patience = time.monotonic(), _EXIT_S / 4
        while not self._pump_until(lambda: self._failed_or(self._exited), patience):
            late = ranks(self._all - self._exited)
            # A script's threads are part of its work, as under torchrun. A function's work ends when it returns.
            if not self._is_script and time.monotonic() - started >= _EXIT_S:
                self._recorder.notify(f"ending {late}: a thread or exit handler still ran after {_EXIT_S:.0f} s")
                return
            self._recorder.notify(f"waiting for the threads and exit handlers of {late}")
            patience *= 3

    def _pump_until(self, done: Callable[[], bool], seconds: float = float("inf")) -> bool:
        deadline = time.monotonic() + seconds
        while not done():
            if time.monotonic() >= deadline:
                return False
            self._pump()
        return True

    def _pump(self) -> None:
        for host in range(len(self._crew.hosts)):
            if host not in self._polls:
                self._polls[host] = (self._crew.engine.submit(host, HostAgent.poll, _POLL_S), time.monotonic())
        futures.wait([poll for poll, _ in self._polls.values()], _POLL_S, futures.FIRST_COMPLETED)
        for host, (poll, asked) in list(self._polls.items()):
            if poll.done():
                del self._polls[host]
                self._silent.discard(host)
                for rank, event in self._crew.result(host, poll):
                    self._handle(rank, self._crew.names[host], event)
            elif time.monotonic() - asked > _SILENT_HOST_S and host not in self._silent:
                self._silent.add(host)
                self._recorder.notify(f"no word from {self._crew.names[host]}; the run ends if Ray declares it dead")
        self._recorder.flush()

    def _handle(self, rank: int | None, host: str, event: events.Event) -> None:
        if self._is_script and rank is not None and rank not in self._returned and event == events.Exited(0, False):
            self._handle(rank, host, events.Returned(None))  # os._exit(0)
        self._recorder.record(rank, host, event)
        if isinstance(event, events.Raised | events.Exited) and rank not in self._returned:
            self._failures.setdefault(rank, Failure(rank, host, event, self._recorder.last_lines(rank, host)))
        milestones = {
            events.Loaded: self._loaded,
            events.Connected: self._connected,
            events.Returned: self._returned,
            events.Exited: self._exited,
        }
        if rank is not None and type(event) in milestones:
            milestones[type(event)].add(rank)
