"""One host's watcher: it hears that host's workers, and passes it all on to the first host's."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from trainwire._agent.protocol import events
from trainwire._agent.resources import OomWatch, UsageSampler
from trainwire._agent.worker.heartbeat import StackDump, dump_stack
from trainwire._boot._trainwire_torch import PEER_ERRORS
from trainwire._hosts.launchers.job import MAX_MEMBERS
from trainwire._net.messages import Request
from trainwire._net.probe.prober import Prober
from trainwire._run.storage.metrics import valid_text
from trainwire._watch import messages
from trainwire._watch.exits import ForeignProcess
from trainwire._watch.messages import MAX_BYTES, Heard, WatchConnection

_CREDENTIALS = struct.Struct("iII")  # process, user and group
_POLL_S = 0.5
_DYING_S = 10.0
_SENDING_S = 2.0
_ABRUPT = events.Raised("It ended abruptly, as when killed by a signal.", "", None, False)


@dataclass
class _Worker:
    process: ForeignProcess
    dump_fd: int = 0
    thread_id: int = 0
    has_said_goodbye: bool = False


class HostWatcher:
    def __init__(self, leader: WatchConnection, prober: Prober, place: tuple[int, int], may_kill: bool) -> None:
        """`place` is the rank and size of a worker that does not know its own."""
        self._leader = leader
        self._prober = prober
        self._place = place
        self._may_kill = may_kill
        self._workers: dict[int, _Worker] = {}
        self._left = asyncio.Event()
        self._oom = OomWatch()

    async def run(self, listener: socket.socket, command: ForeignProcess) -> None:
        """Until the command and every worker have ended, or the first host's watcher has."""
        server = await asyncio.start_unix_server(self._hear_worker, sock=listener, limit=MAX_BYTES)
        tasks = map(asyncio.ensure_future, (self._await_end(command), self._obey(), self._measure()))
        _, pending = await asyncio.wait(list(tasks), return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        server.close()
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            await asyncio.wait_for(self._leader.close(), _SENDING_S)

    async def _await_end(self, command: ForeignProcess) -> None:
        code = await command.wait()
        while self._workers:  # those of the other commands that a launcher started on this host
            self._left.clear()
            await self._left.wait()
        self._leader.send(messages.CommandEnded(code))

    async def _measure(self) -> None:
        sampler = UsageSampler(os.environ.get("CUDA_VISIBLE_DEVICES"))
        while True:
            self._oom.sample()
            if usage := sampler.poll():
                self._leader.send(Heard(0, usage))
            await asyncio.sleep(_POLL_S)

    async def _obey(self) -> None:
        async for frame in self._leader.frames():
            if isinstance(frame, messages.Examine):
                self._leader.send(messages.Examined(await asyncio.to_thread(self._examine, frame.pids)))
            elif isinstance(frame, messages.KillWorkers) and self._may_kill:
                for worker in self._workers.values():
                    worker.process.kill()
            elif isinstance(frame, Request):
                self._leader.send(await asyncio.to_thread(self._prober.handle, frame))

    def _examine(self, pids: tuple[int, ...]) -> dict[int, StackDump]:
        findings = {}
        for pid in pids:
            with contextlib.suppress(KeyError, OSError):
                worker = self._workers[pid]
                if worker.process.is_stopped:
                    findings[pid] = StackDump(is_stopped=True, frames=())
                elif worker.thread_id:
                    findings[pid] = StackDump(
                        False, dump_stack(worker.thread_id, Path(f"/proc/{pid}/fd/{worker.dump_fd}"))
                    )
        return findings

    async def _hear_worker(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, user, _ = _CREDENTIALS.unpack(peer)
        with contextlib.closing(writer), contextlib.suppress(psutil.Error):
            if user != os.getuid() or not pid:
                return
            worker = self._workers[pid] = _Worker(ForeignProcess(pid))
            try:
                with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                    async for line in reader:
                        self._hear(pid, worker, *json.loads(line))
                await self._tell_of_end(pid, worker)
            finally:
                del self._workers[pid]
                self._left.set()

    def _hear(self, pid: int, worker: _Worker, kind: str, fields: dict[str, Any]) -> None:
        if kind == "heartbeat":
            self._leader.send(Heard(pid, events.heartbeat_from(fields)))
        elif kind == "records":
            self._leader.send(Heard(pid, events.recorded_from(fields)))
        elif kind == "hello":
            worker.dump_fd = int(fields["dump_fd"])
            rank, size = self._place if fields["rank"] is None else (fields["rank"], fields["size"])
            if 0 <= rank < size <= MAX_MEMBERS:
                self._leader.send(messages.Joined(pid, rank, size, bool(fields["has_group"])))
        elif kind == "thread":
            worker.thread_id = int(fields["id"])
        elif kind == "returned":
            worker.has_said_goodbye = True
            self._leader.send(Heard(pid, events.Returned(None)))
        elif kind == "raised":
            worker.has_said_goodbye = True
            summary, text = valid_text(fields["summary"]), valid_text(fields["traceback"])
            raised = events.Raised(summary, text, None, bool(PEER_ERRORS.search(summary)), self._oom.killed_lately())
            self._leader.send(Heard(pid, raised))

    async def _tell_of_end(self, pid: int, worker: _Worker) -> None:
        try:
            code = await asyncio.wait_for(worker.process.wait(), _DYING_S)
        except asyncio.TimeoutError:
            self._leader.send(messages.Unwatched(pid))
            return
        if code is not None:
            self._leader.send(Heard(pid, events.Exited(code, code == -signal.SIGKILL and self._oom.killed_lately())))
        elif not worker.has_said_goodbye:
            self._leader.send(Heard(pid, _ABRUPT))
