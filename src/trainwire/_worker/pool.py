"""The agent's side of the fork server: starts workers, and hears what they say."""

from __future__ import annotations

import contextlib
import fcntl
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from trainwire._worker import fork_server
from trainwire._worker.events import Event, Exited, Receiver
from trainwire._worker.lines import LineSplitter
from trainwire._worker.memory import OomWatch

_PIPE_BYTES = 1 << 18
_READS_PER_POLL = 32
# Gathering for a moment keeps a chatty worker from costing the driver a call for each line.
_GATHER_S = 0.02
_STOP_S = 5.0

Heard = list[tuple[int | None, Event]]  # by rank; None is the fork server
_Parser = Callable[[bytes], list[Event]]


class WorkerPool:
    def __init__(self, scratch: Path, preload: str, path: list[str], cwd: str, env: dict[str, str]) -> None:
        self._selector = selectors.DefaultSelector()
        self._pipes: dict[int, tuple[int | None, _Parser]] = {}
        self._lifelines: list[int] = []
        self._forked_any = False
        self._oom = OomWatch()
        self._release_read, self._release = socket.socketpair()
        self._control, theirs = socket.socketpair()
        output = self._open_pipe(None, LineSplitter("stderr").feed)
        with theirs:
            self._server = fork_server.launch(theirs, output, scratch, preload, path, cwd, env)
        os.close(output)
        self._selector.register(self._control, selectors.EVENT_READ)

    def fork(self, rank: int, store: socket.socket | None) -> None:
        """Returns at once: the request waits until the server has imported the framework."""
        parsers = (LineSplitter("stdout").feed, LineSplitter("stderr").feed, Receiver().feed)
        theirs = [self._open_pipe(rank, parser) for parser in parsers]
        lifeline, held = os.pipe()
        self._lifelines.append(held)
        fds = [*theirs, lifeline, self._release_read.fileno(), *([store.fileno()] if store else [])]
        with contextlib.suppress(ConnectionError):  # `poll` reports a dead server, with its last words
            socket.send_fds(self._control, [fork_server.REQUEST.pack(rank)], fds)
        for fd in (*theirs, lifeline):
            os.close(fd)

    def poll(self, seconds: float) -> Heard:
        """Pipes are read only here, so a slow driver slows the workers instead of filling memory."""
        self._oom.sample()
        heard: Heard = []
        if not self._selector.select(seconds):
            return heard
        if self._read_ready(heard) < _PIPE_BYTES // 4:
            time.sleep(_GATHER_S)
        for _ in range(_READS_PER_POLL):
            if not self._read_ready(heard):
                break
        return heard

    def release(self) -> None:
        """Lets the workers that have finished exit."""
        self._release.close()

    def stop(self) -> None:
        for fd in (*self._lifelines, *self._pipes):
            os.close(fd)
        self._control.close()
        try:
            # A server that has forked reaps its workers. One that still imports has nothing to tidy.
            self._server.wait(_STOP_S if self._forked_any else 0)
        except subprocess.TimeoutExpired:
            self._server.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.wait(_STOP_S)
        for closable in (self._release, self._release_read, self._selector):
            closable.close()

    def _open_pipe(self, rank: int | None, parser: _Parser) -> int:
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # past the user's quota, the default size will do
                fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._pipes[ours] = (rank, parser)
        self._selector.register(ours, selectors.EVENT_READ)
        return theirs

    def _read_ready(self, heard: Heard) -> int:
        ready = [key.fd for key, _ in self._selector.select(0)]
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
            self._selector.unregister(fd)
            os.close(fd)
            del self._pipes[fd]
        return len(data)

    def _read_notice(self, heard: Heard) -> None:
        try:
            notice = self._control.recv(fork_server.NOTICE.size, socket.MSG_WAITALL)
        except ConnectionError:
            notice = b""
        if not notice:
            self._selector.unregister(self._control)
            self._note_exit(None, self._server.wait(), heard)
            return
        kind, rank, value = fork_server.NOTICE.unpack(notice)
        self._forked_any = True
        if kind == fork_server.EXITED:
            self._note_exit(rank, value, heard)

    def _note_exit(self, rank: int | None, code: int, heard: Heard) -> None:
        # Its last words come first, down to a line that it never ended.
        for fd, (owner, parser) in list(self._pipes.items()):
            if owner == rank:
                self._read_pipe(fd, heard)
                heard += [(rank, event) for event in parser(b"")]
        heard.append((rank, Exited(code, code == -signal.SIGKILL and self._oom.killed_lately())))
