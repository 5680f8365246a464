"""What a worker holds while it runs the user's code."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from trainwire._agent.protocol.events import Order
from trainwire._agent.worker.heartbeat import HeartbeatSender
from trainwire._agent.worker.held_memory import HeldMemory
from trainwire._agent.worker.link import AgentPipe
from trainwire._agent.worker.preemption import PreemptionNotice
from trainwire._agent.worker.reporter import Reporter
from trainwire._agent.worker.script import outside_worker
from trainwire._agent.worker.specs import Framework, WorkerSpec

_active: Session | None = None


class Session:
    def __init__(self, spec: WorkerSpec, framework: Framework, link: AgentPipe, held_memory: HeldMemory) -> None:
        self.spec = spec
        self.held_memory = held_memory
        self.pid = os.getpid()
        self.link = link
        self.preemption = PreemptionNotice(link)
        self.reporter = Reporter(spec, framework, link, self.preemption)
        self.shards: dict[str, Any] = {}
        self.heartbeat = HeartbeatSender(spec, link)
        self.at_end: Callable[[bool], None] = lambda has_failed: None  # of the user's code, before the driver hears

    def activate(self) -> int:
        """Returns the id of the listening thread."""
        global _active
        _active = self
        return self.link.listen(self._obey, self._tick)

    def _obey(self, order: Order) -> None:
        self.heartbeat.tell_of_steps()  # any of these may end it
        self.preemption.obey(order)

    def _tick(self) -> float:
        self.preemption.handlers.tell_of_sigterm()
        return self.heartbeat.tick(self.reporter.uploader.bytes_stored, self.preemption.times_warned)


def own_session() -> Session | None:
    """None under another launcher, and in a process that a worker has started."""
    return _active if _active and _active.pid == os.getpid() else None


def current_session(caller: str) -> Session:
    # Below a command, a process that runs alone shows only now that it is a worker.
    if _active is None and (
        join := getattr(sys.modules.get("_trainwire_boot._trainwire_ranks"), "join_on_demand", None)
    ):
        join()
    if _active is None:
        raise outside_worker(caller)
    return _active
