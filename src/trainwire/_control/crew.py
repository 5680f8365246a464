"""Calls to the agents of a run, none of which waits for ever or silently."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Concatenate

from trainwire._engines.base import Engine, Notify, P, PlacedHost, T
from trainwire._errors import TrainingFailedError
from trainwire._net import messages
from trainwire._net.explain.words import Names, listing
from trainwire._net.survey import REPLY_DEADLINE_S
from trainwire._worker.agent import HostAgent

# An agent's first call waits for Ray to build the runtime_env, which may install packages.
START_DEADLINE_S = 900.0
_NOTICE_EVERY_S = 15.0


class Crew:
    """Also a `Cluster` for the survey."""

    def __init__(self, engine: Engine, hosts: Sequence[PlacedHost], notify: Notify) -> None:
        self.engine = engine
        self.hosts = hosts
        self.names = Names(hosts)
        self.contacts = [host.contact for host in hosts]
        self._notify = notify

    def await_agents(self) -> None:
        self.exchange(dict.fromkeys(range(len(self.hosts)), messages.StopListening()), START_DEADLINE_S)

    def exchange(
        self, requests: Mapping[int, messages.Request], seconds: float = REPLY_DEADLINE_S
    ) -> Mapping[int, messages.Reply]:
        calls = {host: self.engine.submit(host, HostAgent.probe, request) for host, request in requests.items()}
        return self.gather(calls, "measure the network", seconds)

    def call(self, host: int, method: Callable[Concatenate[HostAgent, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.gather({host: self.engine.submit(host, method, *args, **kwargs)}, "answer", REPLY_DEADLINE_S)[host]

    def gather(self, calls: Mapping[int, futures.Future[T]], purpose: str, seconds: float) -> dict[int, T]:
        deadline = time.monotonic() + seconds
        while True:
            patience = min(_NOTICE_EVERY_S, deadline - time.monotonic())
            done, _ = futures.wait(calls.values(), max(0.0, patience), futures.FIRST_EXCEPTION)
            results = {host: self.result(host, call) for host, call in calls.items() if call in done}
            if len(results) == len(calls):
                return results
            late = listing([self.names[host] for host in calls if host not in results])
            if time.monotonic() >= deadline:
                raise TrainingFailedError(f"{late} did not {purpose} within {seconds:.0f} s.")
            self._notify(f"waiting for {late} to {purpose}")

    def result(self, host: int, call: futures.Future[T]) -> T:
        if error := call.exception():
            raise TrainingFailedError(f"{self.names[host]} {self.engine.explain(error)}")
        return call.result()
