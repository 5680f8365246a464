"""The agent of a command that the user's own launcher runs. It starts no worker, and hears those that call it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import queue
import select
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from trainwire._agent.check import start_check
from trainwire._agent.protocol import events, requests
from trainwire._agent.resources import OomWatch, UsageSampler
from trainwire._agent.worker.heartbeat import StackDump, dump_stack
from trainwire._background import in_background
from trainwire._boot._trainwire_torch import PEER_ERRORS
from trainwire._net import messages
from trainwire._net.inventory import read_kernel_file
from trainwire._net.probe.prober import Prober
from trainwire._net.report import NetworkSettings
from trainwire._run.storage.metrics import valid_text

_CREDENTIALS = struct.Struct("iII")  # process, user and group
_LINE_BYTES = 16 << 20
_MAX_UNSENT = 10_000  # beyond that, the supervisor has long stopped listening
_DYING_S = 10.0
_POLL_S = 0.1
_ABRUPT = events.Raised("It ended abruptly, as when killed by a signal.", "", None, False)
_EXIT_CODE_FIELD = 49  # of /proc/PID/stat, counted from the state
# Linux 6.15's PIDFD_GET_INFO, and the two fields of its `struct pidfd_info` that matter here.
_GET_INFO = 0xC040FF0B
_INFO = struct.Struct("=Q52xi")
_INFO_EXIT = 1 << 3


@dataclass(eq=False)
class _FoundWorker:
    process: ForeignProcess
    rank: int | None = None  # None: it has not said, or another process has taken its place
    has_group: bool = False
    dump_fd: int = 0
    thread_id: int = 0
    has_said_goodbye: bool = False


class CommandAgent:
    """Its supervisor may have proved no secret, so it does nothing that this host's own command has not asked for."""

    def __init__(self, given: NetworkSettings, may_check: bool) -> None:
        self.outcome: Future[bytes] = Future()  # see `requests.Conclude`
        self._given = given
        self._may_check = may_check
        self._prober: Prober | None = None
        self._send_events: Callable[[events.Heard], None] = lambda heard: None
        self._unsent: queue.SimpleQueue[tuple[int | None, events.Event]] = queue.SimpleQueue()
        self._workers: set[_FoundWorker] = set()
        self._changed = threading.Condition()
        self._usage: UsageSampler | None = None
        self._oom: OomWatch | None = None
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
                return self._examine(request.ranks)
        raise PermissionError(f"{type(request).__name__} is not for a command that is only watched")

    def tell(self, orders: Sequence[tuple[int, events.Order]]) -> None:
        if self._may_kill and any(isinstance(order, events.Kill) for _, order in orders):
            for worker in self._present():
                worker.process.kill()

    def forward_events(self, seconds: float) -> None:
        heard: events.Heard = []
        with contextlib.suppress(queue.Empty):
            heard.append(self._unsent.get(timeout=seconds))
        heard += [self._unsent.get() for _ in range(self._unsent.qsize())]
        if self._oom:
            self._oom.sample()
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
        self._may_kill, self._oom = may_kill, OomWatch()
        listener = socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=1024)

        def accept() -> None:
            while True:
                in_background(self._hear_worker, listener.accept()[0], place)

        def await_end() -> None:
            code = command.result()
            with self._changed:  # for those of the other commands that a launcher started on this host
                self._changed.wait_for(lambda: not self._workers)
            self._unsent.put((None, events.CommandEnded(code)))

        in_background(accept)
        return in_background(await_end)

    def _present(self) -> list[_FoundWorker]:
        with self._changed:
            return list(self._workers)

    def _examine(self, ranks: Sequence[int]) -> dict[int, StackDump]:
        dumps = {}
        for worker in self._present():
            if (rank := worker.rank) is None or rank not in ranks:
                continue
            with contextlib.suppress(OSError):
                if worker.process.is_stopped:
                    dumps[rank] = StackDump(is_stopped=True, frames=())
                elif worker.thread_id:
                    file = Path(f"/proc/{worker.process.pid}/fd/{worker.dump_fd}")
                    dumps[rank] = StackDump(is_stopped=False, frames=dump_stack(worker.thread_id, file))
        return dumps

    def _hear_worker(self, sock: socket.socket, place: tuple[int, int]) -> None:
        with sock, sock.makefile("rb") as lines, contextlib.suppress(psutil.Error):
            pid, user, _ = _CREDENTIALS.unpack(
                sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            )
            if user != os.getuid() or not pid:
                return
            worker = _FoundWorker(ForeignProcess(pid))
            with self._changed:
                self._workers.add(worker)
            try:
                with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                    while line := lines.readline(_LINE_BYTES):
                        self._hear(worker, place, *json.loads(line))
                self._tell_of_end(worker)
            finally:
                with self._changed:
                    self._workers.remove(worker)
                    self._changed.notify_all()

    def _hear(self, worker: _FoundWorker, place: tuple[int, int], kind: str, fields: dict[str, Any]) -> None:
        if kind == "heartbeat" and self._unsent.qsize() < _MAX_UNSENT:
            self._send(worker, events.heartbeat_from(fields))
        elif kind == "records" and self._unsent.qsize() < _MAX_UNSENT:
            self._send(worker, events.recorded_from(fields))
        elif kind == "hello":
            worker.dump_fd, worker.has_group = int(fields["dump_fd"]), bool(fields["has_group"])
            self._introduce(worker, *(place if fields["rank"] is None else (fields["rank"], fields["size"])))
        elif kind == "thread":
            worker.thread_id = int(fields["id"])
        elif kind == "returned":
            worker.has_said_goodbye = True
            self._send(worker, events.Returned(None))
        elif kind == "raised":
            worker.has_said_goodbye = True
            summary, text = valid_text(fields["summary"]), valid_text(fields["traceback"])
            blames_peer = bool(PEER_ERRORS.search(summary))
            self._send(worker, events.Raised(summary, text, None, blames_peer, self._ran_out_of_memory()))

    def _introduce(self, worker: _FoundWorker, rank: int, size: int) -> None:
        """A process that only starts the real workers gives way to them."""
        with self._changed:
            rivals = [other for other in self._workers if other.rank == rank and other is not worker]
            is_outdone = not worker.has_group and any(one.has_group and not one.has_said_goodbye for one in rivals)
            if is_outdone or not 0 <= rank < size <= events.MAX_RANKS:
                return
            for other in rivals:
                other.rank = None
            worker.rank = rank
            self._send(worker, events.Found(worker.process.pid, size, worker.has_group))
            self._usage = self._usage or UsageSampler(os.environ.get("CUDA_VISIBLE_DEVICES"))

    def _tell_of_end(self, worker: _FoundWorker) -> None:
        try:
            code = worker.process.wait(_DYING_S)
        except TimeoutError:
            self._send(worker, events.Unwatched())
            return
        if code is not None:
            self._send(worker, events.Exited(code, code == -signal.SIGKILL and self._ran_out_of_memory()))
        elif not worker.has_said_goodbye:
            self._send(worker, _ABRUPT)

    def _ran_out_of_memory(self) -> bool:
        return self._oom is not None and self._oom.killed_lately()

    def _send(self, worker: _FoundWorker, event: events.Event) -> None:
        if (rank := worker.rank) is not None:
            self._unsent.put((rank, event))


class ForeignProcess:
    """One that is not our child."""

    def __init__(self, pid: int) -> None:
        """Raises psutil.Error if it is gone."""
        self.pid = pid
        self._process = psutil.Process(pid)
        self._fd = -1
        with contextlib.suppress(AttributeError, OSError):  # before Linux 5.3
            self._fd = os.pidfd_open(pid)

    @property
    def is_stopped(self) -> bool:
        return self._status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.kill()

    def wait(self, seconds: float | None = None) -> int | None:
        """The exit code, negative for a signal. An older Linux says it only until the parent has asked."""
        try:
            if not self._has_ended_within(seconds):
                raise TimeoutError
            status = self._status_of_zombie()
            status = self._status_by_descriptor() if status is None else status
            return None if status is None else os.waitstatus_to_exitcode(status)
        finally:
            if self._fd >= 0:
                os.close(self._fd)
                self._fd = -1

    def _has_ended_within(self, seconds: float | None) -> bool:
        if self._fd >= 0:
            poller = select.poll()
            poller.register(self._fd, select.POLLIN)
            return bool(poller.poll(seconds and 1000 * seconds))
        began = time.monotonic()
        while self._status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            if seconds is not None and time.monotonic() - began >= seconds:
                return False
            time.sleep(_POLL_S)
        return True

    def _status(self) -> str:
        try:
            return self._process.status()
        except psutil.Error:
            return psutil.STATUS_DEAD

    def _status_of_zombie(self) -> int | None:
        fields = read_kernel_file(f"/proc/{self.pid}/stat").rpartition(") ")[2].split()
        return int(fields[_EXIT_CODE_FIELD]) if fields[:1] == ["Z"] else None

    def _status_by_descriptor(self) -> int | None:
        try:
            known, status = _INFO.unpack(fcntl.ioctl(self._fd, _GET_INFO, _INFO.pack(_INFO_EXIT, 0)))
        except (OSError, ValueError):
            return None
        return int(status) if known & _INFO_EXIT else None
