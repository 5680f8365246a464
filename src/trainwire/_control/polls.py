"""Keeps a poll open to each host's agent. Its return is the host's heartbeat."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent import futures

from trainwire._control.background import AwakeClock
from trainwire._control.crew import SILENT_HOST_S, Crew
from trainwire._engines.base import Notify
from trainwire._worker.agent import HostAgent
from trainwire._worker.events import Event, Heard

_POLL_S = 0.25
_HURRIED_POLL_S = 0.01
_LATE_S = 1.5
_MENTION_S = 15.0


class Polls:
    def __init__(self, crew: Crew, notify: Notify) -> None:
        self.now = 0.0
        self.has_late_host = False
        self._calm_at = 0.0
        self._crew = crew
        self._notify = notify
        self._clock = AwakeClock()
        self._open: dict[int, tuple[futures.Future[Heard], float]] = {}
        self._mentioned: set[int] = set()

    def hear(self, hurry: bool) -> Iterator[tuple[int, int | None, Event]]:
        """Hosts, ranks and events. `hurry`: the driver will soon have something to say, which waits behind a poll."""
        self._calm_at = self._calm_at if hurry else self.now
        # Quick polls would take CPU from a long transfer, so they slow down as the wait goes on.
        seconds = min(_POLL_S / 2, max(_HURRIED_POLL_S, (self.now - self._calm_at) / 5)) if hurry else _POLL_S
        crew = self._crew
        for host in range(len(crew.hosts)):
            if host not in self._open:
                self._open[host] = (crew.submit(host, HostAgent.poll, seconds), self._clock.now())
        futures.wait([poll for poll, _ in self._open.values()], seconds, futures.FIRST_COMPLETED)
        self.now = self._clock.now()
        for host, (poll, _) in list(self._open.items()):
            if poll.done():
                del self._open[host]
                self._mentioned.discard(host)
                crew.check_on(host, 0)
                yield from ((host, rank, event) for rank, event in crew.result(host, poll))
        self.has_late_host = any(self.now - asked > _LATE_S for _, asked in self._open.values())
        for host, (_, asked) in self._open.items():
            self._check(host, self.now - asked)

    def _check(self, host: int, silent_s: float) -> None:
        name = self._crew.names[host]
        self._crew.check_on(host, silent_s)
        if silent_s >= SILENT_HOST_S:
            raise self._crew.lost(host, f"{name} is up, but has not answered for {SILENT_HOST_S:.0f} s.")
        if silent_s >= _MENTION_S and host not in self._mentioned:
            self._mentioned.add(host)
            self._notify(f"no word from {name}, though it is up; waiting up to {SILENT_HOST_S:.0f} s")
