"""The agent of a joined host, which has a command line and a terminal of its own."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from trainwire._agent.agent import HostAgent
from trainwire._agent.protocol import requests
from trainwire._agent.protocol.events import Exited, Heard, Loaded, Output
from trainwire._agent.server import AgentServer
from trainwire._agent.worker.jobs import Job


@dataclass
class OwnSetup:
    """What this host's own command has asked for."""

    job: Job | None  # None: it takes host 0's
    variables: Mapping[str, str] = field(default_factory=dict)
    sees_all_gpus: bool = False  # as under torchrun, where a worker may use more than one
    show: Callable[[int | None, Output], None] = lambda rank, output: None
    metadata: dict[str, Any] = field(default_factory=dict)
    storage_path: str | os.PathLike[str] | None = None
    run_name: str = ""
    pids: dict[int, int] = field(default_factory=dict)  # of the workers that run, by rank


class JoinedAgent(HostAgent):
    """It trusts its supervisor: the one in its own process, or one that has proved the secret."""

    def __init__(self, own: OwnSetup, probe_secret: bytes, send_events: Callable[[Heard], None]) -> None:
        environ = {**os.environ, **own.variables}
        super().__init__(probe_secret, environ, own.job is not None, lambda heard: send_events(self._hear(heard)))
        self._own = own

    @classmethod
    def serve(cls, own: OwnSetup, probe_secret: bytes) -> AgentServer:
        return AgentServer(functools.partial(cls, own, probe_secret))

    def _prepare(self, spec: requests.Prepare) -> tuple[bool, bytes]:
        if self._own.job:
            spec = replace(
                spec, preload=self._own.job.framework.preload, sources=spec.sources if self._workspaces else None
            )
        if self._own.sees_all_gpus:  # workers get the first of them, so their numbers stay right
            spec = replace(spec, gpus=None)
        return super()._prepare(spec)

    def _start_workers(self, request: requests.StartWorkers) -> None:
        job = self._own.job
        super()._start_workers(
            replace(request, job=pickle.dumps(job), is_command=job.finds_workers) if job else request
        )

    def _end_workers(self) -> None:
        super()._end_workers()
        self._own.pids.clear()

    def _hear(self, heard: Heard) -> Heard:
        for rank, event in heard:
            if isinstance(event, Output):
                with contextlib.suppress(OSError):  # host 0 has the output too
                    self._own.show(rank, event)
            elif isinstance(event, Loaded) and rank is not None:
                self._own.pids[rank] = event.pid
            elif isinstance(event, Exited) and rank is not None:
                self._own.pids.pop(rank, None)
        return heard
