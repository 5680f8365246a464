"""The agent of a command that the user's own launcher runs. It starts no worker, and hears those that call it."""

from __future__ import annotations

import contextlib
import os
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from trainwire._agent.check import start_check
from trainwire._agent.command.finder import FoundWorker, WorkerFinder
from trainwire._agent.protocol import events, requests
from trainwire._agent.resources import UsageSampler
from trainwire._background import in_background
from trainwire._net import messages
from trainwire._net.probe.prober import Prober
from trainwire._net.report import NetworkSettings

_MAX_UNSENT = 10_000  # beyond that, the supervisor has long stopped listening
_CHATTER = (events.Heartbeat, events.Recorded, events.Logged)


class CommandAgent:
    """Its supervisor may have proved no secret, so it does nothing that this host's own command has not asked for."""

    def __init__(self, given: NetworkSettings, may_check: bool) -> None:
        self.outcome: Future[bytes] = Future()  # see `requests.Conclude`
        self._given = given
        self._may_check = may_check
        self._prober: Prober | None = None
        self._send_events: Callable[[events.Heard], None] = lambda heard: None
        self._unsent: queue.SimpleQueue[tuple[int | None, events.Event]] = queue.SimpleQueue()
        self._finder: WorkerFinder | None = None
        self._usage: UsageSampler | None = None
        self._may_kill = False

    def connect(self, probe_secret: bytes, send_events: Callable[[events.Heard], None]) -> CommandAgent:
        self._prober = Prober(probe_secret, start_check=start_check if self._may_check else None)
        self._send_events = send_events
        return self

    def handle(self, request: requests.Request) -> object:
        assert self._prober
        match request:
            case requests.Probe(messages.Describe()):  # the leader's settings are only the leader's
                return self._prober.handle(messages.Describe({}, self._given))
            case requests.Probe():
                return self._prober.handle(request.request)
            case requests.Conclude():
                self.outcome.set_result(request.outcome)
                return None
            case requests.Examine():
                return self._finder.examine(request.ranks) if self._finder else {}
        raise PermissionError(f"{type(request).__name__} is not for a command that is only watched")

    def tell(self, orders: Sequence[tuple[int, events.Order]]) -> None:
        if self._finder and self._may_kill and any(isinstance(order, events.Kill) for _, order in orders):
            for worker in self._finder.present():
                worker.process.kill()

    def forward_events(self, seconds: float) -> None:
        heard: events.Heard = []
        with contextlib.suppress(queue.Empty):
            heard.append(self._unsent.get(timeout=seconds))
        heard += [self._unsent.get() for _ in range(self._unsent.qsize())]
        if self._finder:
            self._finder.oom.sample()
        if self._usage and (usage := self._usage.poll()):
            heard.append((None, usage))
        self._send_events(heard)

    def stop(self) -> None:
        if self._prober:
            self._prober.close()

    def watch(self, name: str, command: Future[int | None], place: tuple[int, int], may_kill: bool) -> Future[None]:
        """Takes the workers' calls at the socket of that name, until the command and all of them have ended.

        `place` is the rank and size of a worker that does not know its own.
        """
        self._may_kill = may_kill
        finder = self._finder = WorkerFinder(name, place, self._hear)

        def await_end() -> None:
            code = command.result()
            finder.await_ends()  # also of the other commands that a launcher started on this host
            self._unsent.put((None, events.CommandEnded(code)))

        return in_background(await_end)

    def _hear(self, worker: FoundWorker, rank: int | None, event: events.Event) -> None:
        if rank is not None and not (isinstance(event, _CHATTER) and self._unsent.qsize() >= _MAX_UNSENT):
            self._unsent.put((rank, event))
        if isinstance(event, events.Found):
            self._usage = self._usage or UsageSampler(os.environ.get("CUDA_VISIBLE_DEVICES"))
