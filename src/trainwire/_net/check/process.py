"""A host's end of the check. PyTorch runs in a process of its own, which ends when its connection closes."""

from __future__ import annotations

import contextlib
import importlib
import os
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import NoReturn

from msgspec.structs import replace

from trainwire._net.messages import CheckProgress, CheckRequest, PollCheck

_POLL_S = 0.1
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; import trainwire._net.check.process as p; p.serve(int(sys.argv[1]))"


class CheckProcess:
    def __init__(self, start: Callable[[int], None]) -> None:
        """`start` has another process call `serve` with the descriptor that it is given."""
        ours, theirs = socket.socketpair()
        with theirs:
            start(theirs.fileno())
        self._connection = Connection(ours.detach())
        self._latest = CheckProgress()

    def handle(self, request: CheckRequest) -> CheckProgress:
        """It returns soon, whatever the devices do."""
        try:
            if not isinstance(request, PollCheck):
                with contextlib.suppress(ConnectionError):  # its last words are still to be read
                    self._connection.send(request)
            seconds = _POLL_S
            while self._connection.poll(seconds):
                self._latest, seconds = self._connection.recv(), 0
        except (EOFError, OSError):
            self._latest = replace(self._latest, error=self._latest.error or "the process of the check has died")
        return self._latest

    def close(self) -> None:
        self._connection.close()


def start_python(environ: Mapping[str, str], fd: int) -> None:
    """For a host that has no fork server."""
    command = [sys.executable, "-c", _BOOT, str(fd), *sys.path]
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[fd], env=environ, start_new_session=True)


def serve(fd: int, in_background: bool = True) -> NoReturn:
    if in_background and os.fork():  # so that nobody needs to wait for a process that a device may keep from ending
        os._exit(0)
    try:
        importlib.import_module("trainwire.torch._check").serve(Connection(fd))
    except BaseException:
        traceback.print_exc()
    os._exit(0)
