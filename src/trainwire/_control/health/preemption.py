"""Gives a job that is about to lose a host, or its driver, the chance to checkpoint."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Collection, Iterable, Iterator

from trainwire._control.crew import Crew
from trainwire._control.keeper import Keeper
from trainwire._control.policy import Fault
from trainwire._control.setting import Setting
from trainwire._errors import PreemptionError, PreemptionInfo, WorkerGroupError
from trainwire._worker.events import AgreeOnPreemption, Preempting
from trainwire._worker.preemption import may_take_sigterm

SIGTERM_S = 25.0  # Kubernetes and Slurm send SIGKILL 30 s after SIGTERM
_DRAIN_S = 120.0  # for a drain that names no deadline
_ASK_RAY_EVERY_S = 2.0
_AGREE_S = 3.0
_LINGER_S = 2.0  # for a loop that returns once it has checkpointed
_UPLOAD_S = 600.0


class Preemption:
    def __init__(self, setting: Setting, crew: Crew, keeper: Keeper) -> None:
        self.ends_driver = False
        self._setting = setting
        self._crew = crew
        self._keeper = keeper
        self._info: PreemptionInfo | None = None
        self._cause = ""
        self._is_urgent = False
        self._noticed = self._deadline = self._asked_at = 0.0
        self._safe_at: float | None = None
        self._stored_before: object = None
        self._questions: dict[int, int] = {}
        self._calls: dict[int, int] = {}
        self._handling: set[int] = set()
        self._threshold: int | None = None
        self._reports_at_notice = 0

    @property
    def has_begun(self) -> bool:
        return self._info is not None

    @contextlib.contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        """A handler of the user's own is left alone. A second SIGTERM ends the driver at once."""

        def note(number: int, frame: object) -> None:
            self.ends_driver = True
            signal.signal(signal.SIGTERM, before)

        before = signal.getsignal(signal.SIGTERM)
        if is_ours := may_take_sigterm():
            signal.signal(signal.SIGTERM, note)
        try:
            yield
        finally:
            if is_ours:
                signal.signal(signal.SIGTERM, before)

    def hear_sigterm(self, rank: int) -> None:
        self._begin([self._crew.host_of_rank[rank]], f"rank {rank} on {self._crew.name_of_rank(rank)} got SIGTERM")

    def hear_count(self, rank: int, number: int, question: AgreeOnPreemption) -> None:
        self._questions[rank], self._calls[rank] = number, question.calls
        if question.is_handling:
            self._handling.add(rank)

    def awaits_handlers(self, done: Collection[int | None]) -> bool:
        """Whether a rank may still be saving, at the word of the user's own SIGTERM handler."""
        return bool(self._handling.difference(done)) and time.monotonic() < self._deadline

    def tick(self, done: Collection[int]) -> None:
        now = time.monotonic()
        if self.ends_driver and not self._is_urgent:
            self._begin(range(len(self._crew.hosts)), "the driver got SIGTERM")
        elif not self._info and now - self._asked_at >= _ASK_RAY_EVERY_S:
            self._asked_at = now
            self._check_drains()
        if self._info:
            self._agree(now, done)
            self._note_checkpoint(now)
            if self._threshold is not None and self._is_time(now) and not self.awaits_handlers(done):
                raise self.fault()

    def fault(self) -> Fault:
        assert self._info
        rank = self._info.preempted_ranks[0]
        if self._is_urgent and self._threshold == 0 and not self.ends_driver:
            # A loop that never asks is simply killed by SIGTERM, whether or not this rank could put it off.
            return Fault(
                "killed", WorkerGroupError(f"The run was stopped: {self._cause}."), rank, self._crew.name_of_rank(rank)
            )
        error = PreemptionError(f"The run was pre-empted: {self._cause}.", self._info)
        return Fault("preempted", error, rank, self._crew.name_of_rank(rank))

    def explains(self, fault: Fault) -> bool:
        return self._info is not None and fault.kind != "raised" and fault.rank in self._info.preempted_ranks

    def _check_drains(self) -> None:
        deadlines = self._crew.engine.draining()
        hosts = {index: deadlines[h.node.id] for index, h in enumerate(self._crew.hosts) if h.node.id in deadlines}
        if hosts:
            soonest = min(filter(None, hosts.values()), default=None)
            self._begin(hosts, f"Ray is draining {self._crew.names.of(hosts)}", is_sigterm=False, deadline_ms=soonest)

    def _begin(self, hosts: Iterable[int], cause: str, is_sigterm: bool = True, deadline_ms: int | None = None) -> None:
        if self._is_urgent:
            return
        crew, is_first = self._crew, self._info is None
        deadline_ms = int(1000 * (time.time() + SIGTERM_S)) if is_sigterm else deadline_ms
        seconds = max(0.0, deadline_ms / 1000 - time.time()) if deadline_ms else _DRAIN_S
        self._deadline = time.monotonic() + seconds + self._setting.config.failure_config.preemption_grace_s
        ranks = {crew.hosts[h].node.id: [r for r, host in enumerate(crew.host_of_rank) if host == h] for h in hosts}
        self._info, self._cause, self._is_urgent = PreemptionInfo(deadline_ms, ranks), cause, is_sigterm
        self._setting.recorder.notify(f"{cause}; the workers have up to {seconds:.0f} s to checkpoint")
        if is_first:
            self._noticed, self._stored_before = time.monotonic(), self._keeper.last_stored
            self._reports_at_notice = max(self._keeper.ledger.made.values(), default=0)
            for rank in range(len(crew.host_of_rank)):
                crew.tell(rank, Preempting(self.ends_driver))

    def _agree(self, now: float, done: Collection[int]) -> None:
        has_all = len({*self._calls, *done}) == len(self._crew.host_of_rank)
        if self._threshold is None and (has_all or now - self._noticed >= _AGREE_S):
            self._threshold = max(self._calls.values(), default=0)
        while self._threshold is not None and self._questions:
            self._crew.answer(*self._questions.popitem(), (self._threshold, self._info))

    def _note_checkpoint(self, now: float) -> None:
        stored = self._keeper.last_stored
        if self._threshold is not None and self._safe_at is None and stored and stored is not self._stored_before:
            was_warned = any(report.after_notice for report in stored.reports.values())
            self._safe_at = now + _LINGER_S if was_warned else None if self._threshold else now

    def _is_time(self, now: float) -> bool:
        is_heeded = bool(self._threshold)
        is_flying = self._keeper.is_uploading and not self._keeper.has_dealt_with(self._reports_at_notice)
        if self._safe_at is not None and now >= self._safe_at and not is_flying:
            return True
        if self._keeper.is_uploading and (is_flying or is_heeded):
            return now >= self._deadline + _UPLOAD_S
        return now >= self._deadline or (self._is_urgent and not is_heeded)
