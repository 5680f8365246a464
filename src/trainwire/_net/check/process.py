"""A host's end of the check. PyTorch runs in a process of its own, which ends when its connection closes."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection

from msgspec.structs import replace

from trainwire._net.messages import CheckProgress, CheckRequest, PollCheck

_POLL_S = 0.1


class CheckProcess:
    def __init__(self, start: Callable[[int], None]) -> None:
        """`start` starts that process, on the descriptor that it is given."""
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
