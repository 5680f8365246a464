"""The agent's side of the fork server: starts workers, and hears what they say."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import logging
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from msgspec.structs import replace

from trainwire import _printing
from trainwire._agent import fork_server
from trainwire._agent.output import LineSplitter
from trainwire._agent.protocol.events import (
    Event,
    Exited,
    Heard,
    Heartbeat,
    Holding,
    HoldState,
    HostSignalled,
    Interrupt,
    Loaded,
    Order,
    Output,
    PauseOutput,
    Preempting,
    Raised,
    Reported,
    Terminate,
)
from trainwire._agent.resources import OomWatch
from trainwire._agent.worker.heartbeat import StackDump, dump_stack
from trainwire._agent.worker.link import PacketReader
from trainwire._agent.worker.process import spec_file, stack_file
from trainwire._agent.worker.specs import WorkerSpec
from trainwire._link.channel import frame

_log = logging.getLogger(__name__)

_PIPE_BYTES = 1 << 18
_READS_PER_POLL = 32
_EVENTS_PER_POLL = 10_000
_CHATTER = (Output, Reported, Heartbeat)
# Gathering for a moment keeps a chatty worker from costing the driver a call for each line.
_GATHER_S = 0.02
_STOP_S = 5.0
_ANSWER_S = 3.0
_HOLDING_S = 90.0
DYING_S = 115.0  # just short of what the supervisor waits

_Parser = Callable[[bytes], list[Event]]


@dataclass
class _ForkedWorker:
    rank: int
    lifeline: int
    orders: int
    outputs: list[int] = field(default_factory=list)  # the pipes from its stdout and stderr
    unsent: bytearray = field(default_factory=bytearray)
    pid: int = 0
    listener: int = 0
    has_exited: bool = False
    holding: Holding | None = None
    is_told_to_pause: bool = False
    is_paused: bool = False
    is_ending: bool = False  # it has little time, so it must not wait in `print`


class WorkerPool:
    """The server outlives its workers, so that a restart does not import the framework again."""

    def __init__(
        self, scratch: Path, preload: str, path: list[str], cwd: str, env: dict[str, str], shares_stdin: bool = False
    ) -> None:
        self.is_alive = True
        self._scratch = scratch
        self._selector = selectors.DefaultSelector()
        self._pipes: dict[int, tuple[int | None, _Parser]] = {}
        self._workers: dict[int, _ForkedWorker] = {}  # by serial number, which no later worker gets again
        self._serials = itertools.count()
        self._forked_any = False
        self._oom = OomWatch()
        self._control, theirs = socket.socketpair()
        output = self._open_pipe(None, LineSplitter("stderr").feed)
        with theirs:
            self._server = fork_server.launch(theirs, output, scratch, preload, path, cwd, env, shares_stdin)
        os.close(output)
        _log.debug("fork server %d starts in %s, and preloads %s", self._server.pid, cwd, preload or "nothing")
        self._selector.register(self._control, selectors.EVENT_READ)
        _pools.add(self)

    def fork(self, spec: WorkerSpec, store: socket.socket | None) -> None:
        """Returns at once: the request waits until the server has imported the framework."""
        serial, theirs = self._add_worker(spec)
        self._ask_server(fork_server.WORKER, serial, theirs, [store.fileno()] if store else [])

    def adopt(self, spec: WorkerSpec, pid: int, connection: socket.socket) -> int:
        """Gives a process that another has started all that a forked worker has. Returns its serial number."""
        serial, theirs = self._add_worker(spec)
        self._workers[serial].pid = pid
        is_connected = connection.fileno() >= 0  # it may have died already
        self._ask_server(fork_server.ADOPT, serial, theirs, [connection.fileno()] if is_connected else [])
        return serial

    def let_go(self, serial: int) -> Heard:
        """Of an adopted worker that has ended. Returns its last words."""
        worker = self._workers[serial]
        worker.has_exited = True
        return self.drain(worker.rank)

    def fork_runner(self, fds: list[int]) -> None:
        """For a command. It closes the descriptors here."""
        self._ask_server(fork_server.RUNNER, 0, fds, [])

    def open_outputs(self) -> list[int]:
        """A standard output and error that belong to no rank."""
        return [self._open_pipe(None, LineSplitter(stream).feed) for stream in ("stdout", "stderr")]

    def open_waker(self) -> socket.socket:
        """Any thread may send to it, to end a `wait`."""
        ours, theirs = socket.socketpair()
        self._read_from(ours.detach(), None, lambda data: [])
        return theirs

    def drain(self, rank: int | None) -> Heard:
        """What has been written so far, down to a line that was never ended."""
        heard = Heard()
        for fd, (owner, parser) in list(self._pipes.items()):
            if owner == rank:
                self._read_pipe(fd, heard)
                heard += [(rank, event) for event in parser(b"")]
        return heard

    def fork_check(self, connection: int) -> None:
        """For the check before training, which so needs no import of its own."""
        self._ask_server(fork_server.CHECK, 0, [], [connection])

    def wait(self, seconds: float) -> None:
        """Until `poll` has something to do. Only this call may overlap with the others."""
        with contextlib.suppress(ValueError, OSError):  # the pool has been stopped
            self._selector.select(seconds)

    def poll(self) -> Heard:
        """Pipes are read only here, so a slow driver slows the workers instead of filling memory."""
        self._oom.sample()
        self._send_orders()
        self._pause_outputs()
        heard = Heard()
        if self._read_ready(heard) < _PIPE_BYTES // 4 and heard and all(isinstance(e, _CHATTER) for _, e in heard):
            time.sleep(_GATHER_S)
        for _ in range(_READS_PER_POLL):
            if len(heard) > _EVENTS_PER_POLL or not self._read_ready(heard):
                break
        return heard

    def tell(self, orders: Sequence[tuple[int, Order]]) -> None:
        """By rank. It never waits for a worker, which may be stuck."""
        by_rank = {worker.rank: worker for worker in self._workers.values()}
        for rank, order in orders:
            if not (worker := by_rank.get(rank)):
                continue
            if isinstance(order, PauseOutput):
                worker.is_told_to_pause = order.is_paused
            else:
                worker.unsent += frame(order)
                worker.is_ending |= isinstance(order, Preempting | HostSignalled | Interrupt | Terminate | HoldState)
        self._pause_outputs()
        self._send_orders()

    def examine(self, ranks: Collection[int]) -> dict[int, StackDump]:
        """For workers that have gone silent."""
        findings = {}
        for serial, worker in self._workers.items():
            with contextlib.suppress(psutil.Error, OSError):
                if worker.rank not in ranks or not worker.pid or worker.has_exited:
                    continue
                if psutil.Process(worker.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                    findings[worker.rank] = StackDump(is_stopped=True, frames=())
                elif worker.listener:
                    target = worker.listener if sys.platform == "linux" else worker.pid
                    findings[worker.rank] = StackDump(False, dump_stack(target, stack_file(self._scratch, serial)))
        return findings

    def hold_state(self) -> Heard:
        """Gives the workers time to leave their state in this host's memory, but for those that do not answer."""
        heard, began = Heard(), time.monotonic()
        asked = [worker for worker in self._workers.values() if worker.listener]
        self.tell([(worker.rank, HoldState(is_last=True)) for worker in asked])
        while self.is_alive and (waited := time.monotonic() - began) < _HOLDING_S:
            running = [worker.holding for worker in asked if not worker.has_exited]
            if all(holding.is_done if holding else waited >= _ANSWER_S for holding in running):
                break
            self._selector.select(0.05)
            self._send_orders()
            self._read_ready(heard)
        return heard

    def end_workers(self) -> Heard:
        """Returns their last words, once they are gone and their ports and GPU memory are free."""
        heard, deadline = Heard(), time.monotonic() + DYING_S
        killed: set[int] = set()
        while self.is_alive and time.monotonic() < deadline:
            if not (running := [worker for worker in self._workers.values() if not worker.has_exited]):
                break
            for pid in {worker.pid for worker in running if worker.pid} - killed:
                killed.add(pid)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            if not self._forked_any:  # it is still importing, and no worker has said anything
                self._server.kill()
            self._selector.select(0.05)
            self._read_ready(heard)
        for fd in [fd for fd, (rank, _) in self._pipes.items() if rank is not None]:
            self._close_pipe(fd)
        self._forget_workers()
        return heard

    def disown(self) -> None:
        """In a fork of the driver, such as a DataLoader's, whose copies of these would keep the workers alive."""
        with open(os.devnull) as null:
            for fd in (self._control.fileno(), *(worker.lifeline for worker in self._workers.values())):
                os.dup2(null.fileno(), fd, inheritable=False)

    def stop(self) -> None:
        _pools.discard(self)
        self._forget_workers()
        for fd in list(self._pipes):
            self._close_pipe(fd)
        self._control.close()
        try:
            # A server that has forked reaps its workers. One that still imports has nothing to tidy.
            self._server.wait(_STOP_S if self._forked_any else 0)
        except subprocess.TimeoutExpired:
            self._server.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.wait(_STOP_S)
        self._selector.close()

    def _ask_server(self, kind: int, serial: int, given: list[int], lent: list[int]) -> None:
        with contextlib.suppress(ConnectionError):  # `poll` reports a dead server, with its last words
            socket.send_fds(self._control, [fork_server.REQUEST.pack(kind, serial)], given + lent)
        for fd in given:
            os.close(fd)

    def _add_worker(self, spec: WorkerSpec) -> tuple[int, list[int]]:
        """Returns its serial number, and its ends of the pipes."""
        serial = next(self._serials)
        spec_file(self._scratch, serial).write_bytes(pickle.dumps(spec))
        (lifeline, held), (orders, ours) = os.pipe(), os.pipe()
        _prepare(ours)
        worker = self._workers[serial] = _ForkedWorker(spec.rank, held, ours)
        reader = PacketReader()

        def parse(data: bytes) -> list[Event]:
            messages: list[Event] = [
                replace(message, out_of_memory=self._oom.killed_lately()) if type(message) is Raised else message
                for message in reader.feed(data)
            ]
            if not worker.listener:
                worker.listener = next((loaded.listener for loaded in messages if isinstance(loaded, Loaded)), 0)
            worker.holding = next((one for one in reversed(messages) if isinstance(one, Holding)), worker.holding)
            return messages

        parsers = (LineSplitter("stdout").feed, LineSplitter("stderr").feed, parse)
        theirs = [*(self._open_pipe(spec.rank, parser) for parser in parsers), lifeline, orders]
        worker.outputs = [fd for fd, (_, parser) in self._pipes.items() if parser in parsers[:2]]
        return serial, theirs

    def _forget_workers(self) -> None:
        while self._workers:
            worker = self._workers.popitem()[1]
            self._wait_for_room(worker, False)
            os.close(worker.lifeline)
            os.close(worker.orders)

    def _send_orders(self) -> None:
        for worker in self._workers.values():
            try:
                if worker.unsent:
                    del worker.unsent[: os.write(worker.orders, worker.unsent)]
            except BlockingIOError:
                pass
            except BrokenPipeError:
                worker.unsent.clear()
            self._wait_for_room(worker, bool(worker.unsent))

    def _pause_outputs(self) -> None:
        """While a reader here or at the driver is behind, output stays in its pipes, and all else is still heard."""
        is_behind = _printing.is_behind()
        for worker in self._workers.values():
            is_paused = (is_behind or worker.is_told_to_pause) and not worker.is_ending
            if is_paused != worker.is_paused:
                worker.is_paused = is_paused
                for fd in worker.outputs:
                    if is_paused:
                        self._selector.unregister(fd)
                    else:
                        self._selector.register(fd, selectors.EVENT_READ)

    def _wait_for_room(self, worker: _ForkedWorker, is_wanted: bool) -> None:
        is_waiting = worker.orders in self._selector.get_map()
        if is_wanted and not is_waiting:
            self._selector.register(worker.orders, selectors.EVENT_WRITE)
        elif is_waiting and not is_wanted:
            self._selector.unregister(worker.orders)

    def _close_pipe(self, fd: int) -> None:
        for worker in self._workers.values():
            worker.outputs = [other for other in worker.outputs if other != fd]
        with contextlib.suppress(KeyError):  # it is paused
            self._selector.unregister(fd)
        os.close(fd)
        del self._pipes[fd]

    def _open_pipe(self, rank: int | None, parser: _Parser) -> int:
        ours, theirs = os.pipe()
        self._read_from(ours, rank, parser)
        return theirs

    def _read_from(self, fd: int, rank: int | None, parser: _Parser) -> None:
        _prepare(fd)
        self._pipes[fd] = (rank, parser)
        self._selector.register(fd, selectors.EVENT_READ)

    def _read_ready(self, heard: Heard) -> int:
        ready = [key.fd for key, what in self._selector.select(0) if what & selectors.EVENT_READ]
        size = sum(self._read_pipe(fd, heard) for fd in ready if fd in self._pipes)
        if self._control.fileno() in ready:
            self._read_notice(heard)
        return size + len(ready)

    def _read_pipe(self, fd: int, heard: Heard) -> int:
        rank, parser = self._pipes[fd]
        try:
            data = os.read(fd, _PIPE_BYTES)
        except BlockingIOError:
            return 0
        heard += [(rank, event) for event in parser(data)]
        if not data:
            self._close_pipe(fd)
        return len(data)

    def _read_notice(self, heard: Heard) -> None:
        try:
            notice = self._control.recv(fork_server.NOTICE.size, socket.MSG_WAITALL)
        except ConnectionError:
            notice = b""
        if not notice:
            self._selector.unregister(self._control)
            self.is_alive = False
            self._note_exit(None, self._server.wait(), heard)
            return
        kind, serial, value = fork_server.NOTICE.unpack(notice)
        self._forked_any = True
        if (worker := self._workers.get(serial)) and kind == fork_server.FORKED:
            worker.pid = value
            _log.debug("rank %d is process %d", worker.rank, value)
        elif worker:
            worker.has_exited = True
            self._note_exit(worker.rank, value, heard)

    def _note_exit(self, rank: int | None, code: int, heard: Heard) -> None:
        _log.debug("%s exited with %d", "the fork server" if rank is None else f"rank {rank}", code)
        heard += self.drain(rank)
        heard.append((rank, Exited(code, code == -signal.SIGKILL and self._oom.killed_lately())))


def _prepare(fd: int) -> None:
    os.set_blocking(fd, False)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # past the user's quota, the default size will do
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


_pools: weakref.WeakSet[WorkerPool] = weakref.WeakSet()


def _disown_all() -> None:
    while _pools:
        _pools.pop().disown()


os.register_at_fork(after_in_child=_disown_all)
