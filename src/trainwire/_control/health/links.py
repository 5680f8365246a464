"""Tells a broken network from a stuck program."""

from __future__ import annotations

import time
from collections.abc import Callable

from trainwire._control.crew import Crew
from trainwire._control.policy import Fault
from trainwire._engines.base import Notify
from trainwire._errors import TrainingFailedError, WorkerGroupError
from trainwire._net.explain.render import describe_choice
from trainwire._net.explain.verdict import Verdict
from trainwire._net.explain.words import listing
from trainwire._net.recheck import broken_links

_EVERY_S = 5.0
_SHARE_OF_TIME = 0.05  # on a large cluster a check takes seconds
_RIDE_OUT_S = 12.0


class LinkWatch:
    def __init__(
        self, crew: Crew, verdict: Verdict | None, measure: Callable[[], Verdict], may_restart: bool, notify: Notify
    ) -> None:
        self.has_links = verdict is not None and len(crew.hosts) > 1
        self._crew = crew
        self._verdict = verdict
        self._measure = measure
        self._may_restart = may_restart
        self._notify = notify
        self._due = 0.0

    def check_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.check()

    def check(self) -> None:
        """Raises a Fault if the job's links stay broken. Where nothing can restart, TCP gets time to ride it out."""
        started = time.monotonic()
        if broken := self._broken():
            self._notify(f"{broken}; trying again")
            deadline = started + (0 if self._may_restart else _RIDE_OUT_S)
            while (broken := self._broken()) and time.monotonic() < deadline:
                time.sleep(0.5)
            if broken:
                raise Fault("network", self._error(f"The network failed: {broken}."))
            self._notify("the network is back")
        self._due = time.monotonic() + max(_EVERY_S, (time.monotonic() - started) / _SHARE_OF_TIME)

    def _broken(self) -> str:
        if not (self.has_links and self._verdict and self._verdict.choice):
            return ""
        names, links = self._crew.names, broken_links(self._crew, self._verdict.report, self._verdict.choice)
        return listing([f"{names[link.source]} no longer reaches {names[link.target]} at {link.ip}" for link in links])

    def _error(self, headline: str) -> TrainingFailedError:
        if self._may_restart:
            return WorkerGroupError(headline)  # the next attempt measures anyway
        verdict = self._measure()
        if verdict.choice is None or verdict.choice.one_way:
            return verdict.error()
        other = describe_choice(verdict.report, verdict.choice)
        return WorkerGroupError(f"{headline} With restarts allowed, the run would have gone on {other}.")
