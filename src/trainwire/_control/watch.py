"""Follows an attempt's workers from their start to their exit."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence, Set

from trainwire._boot._trainwire_torch import ONE_WAY_DEADLINE_S
from trainwire._control.crew import Crew
from trainwire._control.desk import Desk
from trainwire._control.ending import CLEAN_EXIT, Ending
from trainwire._control.failures import Failure, root_cause, to_fault
from trainwire._control.health.links import LinkWatch
from trainwire._control.health.preemption import SIGTERM_S, Preemption
from trainwire._control.health.sentry import Sentry
from trainwire._control.keeper import Keeper
from trainwire._control.policy import Fault
from trainwire._control.polls import Polls
from trainwire._control.setting import Setting
from trainwire._errors import WorkerGroupError
from trainwire._net.explain.verdict import Verdict
from trainwire._net.explain.words import ranks
from trainwire._worker import events
from trainwire._worker.specs import START_TIMEOUT_S

_SETTLE_S = 0.3
# How long to wait for the death behind a "connection reset", or for the rest of a checkpoint.
_SETTLE_AT_MOST_S = 3.0
_SAVE_AFTER_FAILURE_S = 15.0
_UPLOAD_AFTER_FAILURE_S = 120.0
_NOTICE_EVERY_S = 30.0


class Watch:
    def __init__(self, setting: Setting, crew: Crew, keeper: Keeper, desk: Desk, links: LinkWatch) -> None:
        self.preemption = Preemption(setting, crew, keeper)
        self.pids: dict[int, int] = {}
        self._is_script = setting.job.is_script
        self._recorder = setting.recorder
        self._crew = crew
        self._keeper = keeper
        self._desk = desk
        self._links = links
        self._sentry = Sentry(setting, crew, links)
        self._polls = Polls(crew, setting.recorder.notify)
        self._ending = Ending(crew, self._is_script, self._pump_until, setting.recorder.notify)
        self._all = frozenset(range(len(crew.host_of_rank)))
        self._connected: set[int] = set()
        self._returned: set[int] = set()
        self._failures: dict[int | None, Failure] = {}
        keeper.on_row = self._sentry.hear_row

    def until_connected(self, verdict: Verdict | None) -> None:
        self._recorder.note("phase", name="import")
        self._await_start(self.pids.keys(), "import the framework and the training code")
        self._recorder.note("phase", name="connect")
        is_in_doubt = verdict and verdict.choice and verdict.choice.one_way
        if verdict and is_in_doubt and not self.until(lambda: self._connected == self._all, ONE_WAY_DEADLINE_S):
            raise verdict.error()
        self._await_start(self._connected, "connect")
        self._recorder.note("phase", name="train")

    def until_finished(self, interrupt: Callable[[], None]) -> None:
        """Raises unless every worker's function returns. `interrupt` may raise too, while all still run."""

        def has_one_returned() -> bool:
            if not self._returned and not self.preemption.has_begun:
                interrupt()
            return bool(self._returned)

        with self.preemption.catching_sigterm(), self._passing_on_ctrl_c():
            self.until(has_one_returned)
            patience = 2 * _NOTICE_EVERY_S
            while not self.until(lambda: self._returned == self._all, patience):
                late = ranks(self._all - self._returned)
                self._recorder.notify(f"{ranks(self._returned)} finished; waiting for {late}")
                patience *= 2
            self._keeper.close()
        if self._keeper.last_stored:
            self._sentry.check_report_counts()
        self._ending.release(lambda: bool(self._failures))

    def until(self, done: Callable[[], bool], seconds: float = float("inf")) -> bool:
        """Raises a Fault if a worker fails first."""
        try:
            is_done = self._pump_until(lambda: bool(self._failures) or done(), seconds)
            if self._failures:
                fault = self._settle()
                if self._is_script and None not in self._failures and not self.preemption.has_begun:
                    self._ending.terminate({*self._returned, *self._failures})
                raise fault
        except Fault as fault:
            if self.preemption.explains(fault) and fault.kind != "preempted":
                preempted = self.preemption.fault()
                preempted.node = fault.node
                raise preempted from None
            raise
        return is_done

    def blame(self, failures: Sequence[Failure]) -> Fault:
        """Raises instead if a lost host or a broken link lies behind them."""
        if root_cause(failures).is_echo:
            self._links.check()
        return to_fault(failures)

    @contextlib.contextmanager
    def _passing_on_ctrl_c(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._ending.interrupt(self._returned)
            raise

    def _await_start(self, reached: Set[int], purpose: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self.until(lambda: len(reached) == len(self._all), min(_NOTICE_EVERY_S, deadline - time.monotonic())):
            late = ranks(self._all - set(reached))
            if time.monotonic() >= deadline:
                raise Fault("hang", WorkerGroupError(f"After {START_TIMEOUT_S:g} s, {late} had yet to {purpose}."))
            self._recorder.notify(f"waiting for {late} to {purpose}")
            self._links.check()

    def _settle(self) -> Fault:
        def root() -> Failure:
            return root_cause(list(self._failures.values()))

        def may_get_checkpoint() -> bool:
            failed = {rank for rank in self._failures if rank is not None}
            return self._keeper.is_busy or self._keeper.ledger.can_complete_without(failed)

        def has_heard_all() -> bool:
            return self._returned | self._failures.keys() >= self._all

        # A death needs no more evidence. An exception may be the echo of one that has yet to arrive.
        self._pump_until(lambda: has_heard_all() or not isinstance(root().event, events.Raised), _SETTLE_S)
        self._pump_until(lambda: has_heard_all() or not (root().is_echo or may_get_checkpoint()), _SETTLE_AT_MOST_S)
        # report() is no barrier, so a slower rank may still be saving for a report that the failed one has made.
        patience = _SAVE_AFTER_FAILURE_S if self._keeper.last_stored else _SETTLE_AT_MOST_S
        self._pump_until(lambda: not self._keeper.ledger.is_one_behind(self._failures.keys()), patience)
        self._pump_until(lambda: not (self._keeper.is_uploading and may_get_checkpoint()), _UPLOAD_AFTER_FAILURE_S)
        self._pump_until(lambda: not self.preemption.awaits_handlers({*self._returned, *self._failures}), SIGTERM_S)
        return self.blame(list(self._failures.values()))

    def _pump_until(self, done: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not done():
            if time.monotonic() >= deadline:
                return False
            self._pump()
        return True

    def _pump(self) -> None:
        self._crew.send_orders()
        hurry = self._keeper.is_busy or self._desk.has_questions or self.preemption.has_begun or bool(self._failures)
        for host, rank, event in self._polls.hear(hurry):
            if type(event) is events.Reported and rank is not None:  # by far the most frequent
                self._recorder.record_report(rank, event)
                self._sentry.hear_report(rank)
                self._keeper.add(rank, event)
            else:
                self._handle(rank, self._crew.names[host], event)
        self._keeper.tick()
        self._desk.tick()
        if not self._failures and self._returned != self._all:
            done = self._returned | self._desk.idle.keys()
            is_excused = self._keeper.is_busy or self._polls.has_late_host or self._connected != self._all
            self._sentry.tick(self._polls.now, is_excused, done, self._keeper.ledger)
            self.preemption.tick(done)
        self._recorder.flush()

    def _handle(self, rank: int | None, host: str, event: events.Event) -> None:
        if self._is_script and rank is not None and rank not in self._returned and event == CLEAN_EXIT:
            self._handle(rank, host, events.Returned(None))  # os._exit(0)
        self._recorder.record(rank, host, event)
        if isinstance(event, events.Raised | events.Exited) and rank not in self._returned:
            self._failures.setdefault(rank, Failure(rank, host, event, self._recorder.last_lines(rank, host)))
        if rank is None:
            return
        self._sentry.hear(rank, event)
        match event:
            case events.Asked(number, events.Share() as share):
                self._keeper.receive(rank, number, share)
            case events.Asked(number, events.AgreeOnPreemption() as question):
                self.preemption.hear_count(rank, number, question)
            case events.Asked(
                number, events.Meet() | events.ListCheckpoints() | events.Fetch() | events.NextCall() as q
            ):
                self._desk.ask(rank, number, q)
            case events.Terminated():
                self.preemption.hear_sigterm(rank)
            case events.Loaded():
                self.pids[rank] = event.pid
            case events.Connected():
                self._connected.add(rank)
            case events.Returned():
                self._returned.add(rank)
                self._keeper.ledger.finish(rank)
                self._desk.finish(rank)
            case events.Exited():
                self._ending.exits[rank] = Failure(rank, host, event, self._recorder.last_lines(rank, host))
