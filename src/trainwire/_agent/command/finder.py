"""Takes the calls of the Python workers below a command, and hears them until they end."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import psutil

from trainwire._agent.protocol import events
from trainwire._agent.resources import OomWatch
from trainwire._agent.worker.heartbeat import StackDump, dump_stack
from trainwire._background import in_background
from trainwire._boot._trainwire_torch import PEER_ERRORS
from trainwire._net.inventory import read_kernel_file
from trainwire._run.storage.metrics import to_plain, valid_text

ABRUPT = events.Raised("It ended abruptly, as when killed by a signal.", "", None, False)
_CREDENTIALS = struct.Struct("iII")  # process, user and group
_LINE_BYTES = 16 << 20
_DYING_S = 10.0
_POLL_S = 0.1
_EXIT_CODE_FIELD = 49  # of /proc/PID/stat, counted from the state
# Linux 6.15's PIDFD_GET_INFO, and the two fields of its `struct pidfd_info` that matter here.
_GET_INFO = 0xC040FF0B
_INFO = struct.Struct("=Q52xi")
_INFO_EXIT = 1 << 3


@dataclass(eq=False)
class FoundWorker:
    process: ForeignProcess
    connection: socket.socket
    rank: int | None = None  # None: it has not said, or another process has taken its place
    has_group: bool = False
    local_place: tuple[int, int] | None = None  # its rank and the size on this host, if it asks for a session
    dump_fd: int = 0
    thread_id: int = 0
    has_said_goodbye: bool = False


class WorkerFinder:
    """Its threads call `send` with each event, and with the worker's rank as it is then."""

    def __init__(
        self, name: str, place: tuple[int, int], send: Callable[[FoundWorker, int | None, events.Event], None]
    ) -> None:
        """`name`: of the socket. `place`: the rank and size of a worker that does not know its own."""
        self.oom = OomWatch()
        self._place = place
        self._send_event = send
        self._workers: set[FoundWorker] = set()
        self._changed = threading.Condition()
        self._listener = socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=1024)
        in_background(self._accept)

    def present(self) -> list[FoundWorker]:
        with self._changed:
            return list(self._workers)

    def await_ends(self, seconds: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._workers, seconds)

    def examine(self, ranks: Collection[int]) -> dict[int, StackDump]:
        dumps = {}
        for worker in self.present():
            if (rank := worker.rank) is None or rank not in ranks:
                continue
            with contextlib.suppress(OSError):
                if worker.process.is_stopped:
                    dumps[rank] = StackDump(is_stopped=True, frames=())
                elif worker.thread_id:
                    file = Path(f"/proc/{worker.process.pid}/fd/{worker.dump_fd}")
                    dumps[rank] = StackDump(is_stopped=False, frames=dump_stack(worker.thread_id, file))
        return dumps

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)  # which wakes `_accept`

    def _accept(self) -> None:
        with self._listener:
            while True:
                in_background(self._hear_worker, self._listener.accept()[0])

    def _hear_worker(self, sock: socket.socket) -> None:
        with sock, sock.makefile("rb") as lines, contextlib.suppress(psutil.Error):
            pid, user, _ = _CREDENTIALS.unpack(
                sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            )
            if user != os.getuid() or not pid:
                return
            worker = FoundWorker(ForeignProcess(pid), sock)
            with self._changed:
                self._workers.add(worker)
            try:
                with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                    while line := lines.readline(_LINE_BYTES):
                        self._hear(worker, *json.loads(line))
                self._tell_of_end(worker)
            finally:
                with self._changed:
                    self._workers.remove(worker)
                    self._changed.notify_all()

    def _hear(self, worker: FoundWorker, kind: str, fields: dict[str, Any]) -> None:
        match kind:
            case "heartbeat":
                self._send(worker, events.heartbeat_from(fields))
            case "records":
                self._send(worker, events.recorded_from(fields))
            case "observed":
                self._send(worker, events.observed_from(fields))
            case "logged":
                self._send(worker, events.Logged(time.time(), to_plain(fields)))
            case "alone":
                self._send(worker, msgspec.convert(["Alone", *fields.values()], events.Alone))
            case "hello":
                worker.dump_fd, worker.has_group = int(fields["dump_fd"]), bool(fields["has_group"])
                worker.local_place = msgspec.convert(fields.get("local_place"), tuple[int, int] | None)
                place = self._place if fields["rank"] is None else (fields["rank"], fields["size"])
                if not self._introduce(worker, *place) and worker.local_place:
                    worker.connection.sendall(b"-")  # in place of a session
            case "thread":
                worker.thread_id = int(fields["id"])
            case "returned":
                worker.has_said_goodbye = True
                self._send(worker, events.Returned(None))
            case "raised":
                worker.has_said_goodbye = True
                summary, text = valid_text(fields["summary"]), valid_text(fields["traceback"])
                in_loader = valid_text(fields.get("in_loader", ""))
                blames_peer = bool(PEER_ERRORS.search(summary)) and not in_loader
                holdings = msgspec.convert(fields.get("holdings"), events.GpuHoldings | None)
                was_killed = self.oom.killed_lately()
                self._send(worker, events.Raised(summary, text, None, blames_peer, was_killed, in_loader, holdings))

    def _introduce(self, worker: FoundWorker, rank: int, size: int) -> bool:
        """A process that only starts the real workers gives way to them. One with a session keeps its place."""
        with self._changed:
            rivals = [other for other in self._workers if other.rank == rank and other is not worker]
            is_outdone = not worker.has_group and any(one.has_group and not one.has_said_goodbye for one in rivals)
            others = [one for one in rivals if one.process.pid != worker.process.pid and not one.process.has_ended]
            if is_outdone or any(one.local_place for one in others) or not 0 <= rank < size <= events.MAX_RANKS:
                return False
            for other in rivals:
                other.rank = None
            worker.rank = rank
            self._send(worker, events.Found(worker.process.pid, size, worker.has_group))
            return True

    def _tell_of_end(self, worker: FoundWorker) -> None:
        try:
            code = worker.process.wait(0 if worker.rank is None else _DYING_S)
        except TimeoutError:
            self._send(worker, events.Unwatched())
            return
        if code is not None:
            self._send(worker, events.Exited(code, code == -signal.SIGKILL and self.oom.killed_lately()))
        elif not worker.has_said_goodbye:
            self._send(worker, ABRUPT)

    def _send(self, worker: FoundWorker, event: events.Event) -> None:
        self._send_event(worker, worker.rank, event)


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

    @property
    def has_ended(self) -> bool:
        return self._status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)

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
        while not self.has_ended:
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
