"""Calls to the agents of a run, none of which waits for ever or silently."""

from __future__ import annotations

import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any, Concatenate

from trainwire._control.background import in_background
from trainwire._control.policy import Fault
from trainwire._engines.base import Engine, Notify, P, PlacedHost, T
from trainwire._errors import WorkerGroupError
from trainwire._net import messages
from trainwire._net.explain.words import Names, listing
from trainwire._worker.agent import HostAgent
from trainwire._worker.events import Answer, Order

# An agent's first call waits for Ray to build the runtime_env, which may install packages.
START_DEADLINE_S = 900.0
SILENT_HOST_S = 300.0  # for one that is still up
_NOTICE_EVERY_S = 15.0
_KNOCK_AFTER_S = 3.0


class Crew:
    """The hosts of one attempt, by index. Also a `Cluster` for the survey."""

    def __init__(self, engine: Engine, hosts: Sequence[PlacedHost], notify: Notify) -> None:
        self.engine = engine
        self.hosts = hosts
        self.names = Names(hosts)
        self.contacts = [host.node.contact for host in hosts]
        self.host_of_rank = [index for index, host in enumerate(hosts) for _ in host.gpus_by_worker]
        self._notify = notify
        self._knocks: dict[int, tuple[futures.Future[bool], float]] = {}
        self._orders: dict[int, list[tuple[int, Order]]] = defaultdict(list)

    def await_agents(self) -> None:
        self.exchange(dict.fromkeys(range(len(self.hosts)), messages.StopListening()), START_DEADLINE_S)

    def exchange(
        self, requests: Mapping[int, messages.Request], seconds: float = SILENT_HOST_S
    ) -> Mapping[int, messages.Reply]:
        calls = {host: self.submit(host, HostAgent.probe, request) for host, request in requests.items()}
        return self.gather(calls, "measure the network", seconds)

    def submit(
        self, host: int, method: Callable[Concatenate[HostAgent, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> futures.Future[T]:
        return self.engine.submit(self.hosts[host].node.id, method, *args, **kwargs)

    def call(self, host: int, method: Callable[Concatenate[HostAgent, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.gather({host: self.submit(host, method, *args, **kwargs)}, "answer", SILENT_HOST_S)[host]

    def gather(self, calls: Mapping[int, futures.Future[T]], purpose: str, seconds: float) -> dict[int, T]:
        started, notices = time.monotonic(), 1
        while True:
            done, _ = futures.wait(calls.values(), 0.25, futures.FIRST_EXCEPTION)
            results = {host: self.result(host, call) for host, call in calls.items() if call in done}
            if not (late := [host for host in calls if host not in results]):
                return results
            waited, names = time.monotonic() - started, listing([self.names[host] for host in late])
            if waited >= seconds:
                raise self.lost(late[0], f"{names} did not {purpose} within {seconds:.0f} s.")
            for host in late:
                self.check_on(host, waited)
            if waited >= notices * _NOTICE_EVERY_S:
                notices += 1
                self._notify(f"waiting for {names} to {purpose}")

    def result(self, host: int, call: futures.Future[T]) -> T:
        if error := call.exception():
            text = f"{self.names[host]} {self.engine.explain(error)}"
            if self.engine.is_loss(error):
                fault = self.lost(host, text)
                if self.engine.answers(self.hosts[host].node):
                    fault.kind = "killed"  # only its agent is gone, which even an elastic run must count
                raise fault
            raise Fault("raised", WorkerGroupError(text), host=self.names[host])
        return call.result()

    def check_on(self, host: int, silent_s: float) -> None:
        """Raises if a host that has been silent is gone, and not merely busy."""
        if silent_s < _KNOCK_AFTER_S:
            self._knocks.pop(host, None)
            return
        knock, at = self._knocks.get(host, (None, 0.0))
        if knock and knock.done() and not knock.result():
            raise self.lost(host, f"{self.names[host]} was lost: it has not answered for {silent_s:.0f} s.")
        if not knock or (knock.done() and time.monotonic() - at >= _KNOCK_AFTER_S):
            self._knocks[host] = (in_background(self.engine.answers, self.hosts[host].node), time.monotonic())

    def lost(self, host: int, text: str) -> Fault:
        rank = self.host_of_rank.index(host) if host in self.host_of_rank else None
        return Fault("host-lost", WorkerGroupError(text), rank, self.names[host], self.hosts[host].node.id)

    def name_of_rank(self, rank: int) -> str:
        return self.names[self.host_of_rank[rank]]

    def tell(self, rank: int, order: Order) -> None:
        self._orders[self.host_of_rank[rank]].append((rank, order))

    def answer(self, rank: int, number: int, value: Any) -> None:
        self.tell(rank, Answer(number, pickle.dumps(value)))

    def send_orders(self) -> None:
        """A failure shows in the host's next poll."""
        while self._orders:
            host, orders = self._orders.popitem()
            self.submit(host, HostAgent.tell, orders)
