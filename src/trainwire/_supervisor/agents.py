"""The agents of one attempt, by index."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import msgspec

from trainwire._agent.protocol import requests
from trainwire._agent.protocol.client import AgentClient
from trainwire._agent.protocol.events import Answer, Answered, Order
from trainwire._background import Notify
from trainwire._errors import WorkerGroupError
from trainwire._hosts.placement import Node
from trainwire._hosts.provider import Gpus
from trainwire._net import messages as probe
from trainwire._net.explain.words import Names
from trainwire._supervisor.lifecycle import messages
from trainwire._supervisor.lifecycle.outages import QUIET_S

CALL_TIMEOUT_S = 900.0  # an agent's first call waits for Ray to build the runtime_env, which may install packages


@dataclass(frozen=True)
class PlacedHost:
    node: Node
    agent: AgentClient
    gpus_by_worker: tuple[Gpus, ...] = ()  # one entry for each worker
    threads: int = 1


class CallError(WorkerGroupError):
    """An agent could not do what it was asked."""


class Agents:
    """Also a `Cluster` for the survey. `call`, `call_all` and `exchange` block, so the loop leaves them to tasks."""

    def __init__(
        self, hosts: Sequence[PlacedHost], timeout_s: float = CALL_TIMEOUT_S, say_if_late: Notify | None = None
    ) -> None:
        self.hosts = hosts
        self.names = Names([host.node for host in hosts])
        self.contacts = [host.node.contact for host in hosts]
        self.host_of_rank = [index for index, host in enumerate(hosts) for _ in host.gpus_by_worker]
        self.name_of_rank = [self.names[host] for host in self.host_of_rank]
        self.is_cancelled = False
        self._calling = threading.Lock()
        self._say_if_late = say_if_late
        self._timeout_s = timeout_s
        self._orders: dict[int, list[tuple[int, Order]]] = defaultdict(list)
        self._heard: dict[int, tuple[int, float]] = {}  # how many packets had come, and when
        self._quiet: set[int] = set()
        self._disconnected: set[int] = set()

    def exchange(self, asked: Mapping[int, probe.Request]) -> Mapping[int, probe.Reply]:
        return self.call_all({host: requests.Probe(request) for host, request in asked.items()}, probe.Reply)

    def call(self, host: int, request: requests.Request, returns: Any = None) -> Any:
        return self.call_all({host: request}, returns)[host]

    def call_all(self, asked: Mapping[int, requests.Request], returns: Any = None) -> dict[int, Any]:
        """`returns` is the type of each reply. Raises CallError, also when the attempt has ended."""
        with self._calling:
            self.check_cancelled()
            calls = {host: self.hosts[host].agent.call(request) for host, request in asked.items()}
        rounds = 0
        while futures.wait(calls.values(), 0.25).not_done:
            self.check_cancelled()
            late, rounds = [host for host, call in calls.items() if not call.done()], rounds + 1
            if lost := [host for host in late if self.hosts[host].agent.loss]:
                raise CallError(f"{self.names[lost[0]]} {self.hosts[lost[0]].agent.loss}")
            if late and rounds / 4 >= self._timeout_s:  # rounds, since a driver that was stopped has not waited
                raise CallError(f"{self.names.of(late)} did not answer within {self._timeout_s:.0f} s.")
            if self._say_if_late and rounds % 60 == 0:
                self._say_if_late(f"waiting for {self.names.of(late)}, for up to {self._timeout_s:.0f} s")
        for host, call in calls.items():
            if error := call.result().error:
                raise CallError(f"{self.names[host]} failed: {error}")
        return {host: msgspec.msgpack.decode(call.result().value, type=returns) for host, call in calls.items()}

    def call_until_done(self, host: int, request: requests.Request) -> None:
        """For work that the agent does beside its other calls. Each answer says whether that has ended."""
        while not self.call(host, request, bool):
            time.sleep(0.05)

    def call_those_heard(self, asked: Mapping[int, requests.Request], returns: Any) -> list[Any]:
        """The replies of the hosts that answer in time. One that is or becomes quiet or lost is not waited for."""

        def is_heard(host: int) -> bool:
            return not (host in self._quiet or self.hosts[host].agent.loss or self.is_cancelled)

        calls = {host: self.hosts[host].agent.call(request) for host, request in asked.items() if is_heard(host)}
        for _ in range(int(4 * self._timeout_s)):  # rounds, as in `call_all`
            if all(call.done() or not is_heard(host) for host, call in calls.items()):
                break
            futures.wait(calls.values(), 0.25)
        replies = [call.result() for call in calls.values() if call.done() and not call.result().error]
        return [msgspec.msgpack.decode(reply.value, type=returns) for reply in replies]

    def expect_ranks(self, hosts: Sequence[int]) -> None:
        """For ranks that another launcher places. Each counts as being on that host until it is located."""
        self.host_of_rank, self.name_of_rank = list(hosts), [self.names[host] for host in hosts]

    def locate(self, rank: int, host: int) -> None:
        self.host_of_rank[rank], self.name_of_rank[rank] = host, self.names[host]

    def tell(self, ranks: Iterable[int], order: Order) -> None:
        for rank in ranks:
            self._orders[self.host_of_rank[rank]].append((rank, order))

    def answer(self, rank: int, number: int, value: Answered) -> None:
        self.tell([rank], Answer(number, value))

    def send_orders(self) -> None:
        while self._orders:
            host, orders = self._orders.popitem()
            self.hosts[host].agent.tell(orders)

    def check_heartbeats(self, now: float) -> Iterator[messages.HostQuiet | messages.HostBack]:
        for index, host in enumerate(self.hosts):
            packets, at = self._heard.setdefault(index, (host.agent.packets, now))
            if host.agent.packets != packets:
                self._heard[index] = (host.agent.packets, now)
                if index in self._quiet or index in self._disconnected:
                    self._quiet.discard(index)
                    self._disconnected.discard(index)
                    yield messages.HostBack(index)
            elif index in self._quiet:
                continue
            elif now - at >= QUIET_S:
                self._quiet.add(index)
                yield messages.HostQuiet(index, now - at, is_starting=not packets)
            elif packets and host.agent.is_disconnected and index not in self._disconnected:
                self._disconnected.add(index)
                yield messages.HostQuiet(index, now - at, is_starting=False, is_disconnected=True)

    def cancel(self) -> None:
        """No call that a task makes from now on reaches an agent."""
        with self._calling:
            self.is_cancelled = True

    def check_cancelled(self) -> None:
        if self.is_cancelled:
            raise CallError("the attempt has ended")
