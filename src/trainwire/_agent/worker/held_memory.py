"""Memory that outlasts a worker: files without a name, which the fork server keeps open and later workers inherit.

Nothing is left behind however the run ends, and no mount limits their size. Emptying one frees it for all holders.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import tempfile


class MemoryHolder:
    """The fork server's side."""

    def __init__(self) -> None:
        self.inbox, outbox = socket.socketpair(type=socket.SOCK_DGRAM)
        self.inbox.setblocking(False)
        self._own = [outbox.detach(), _nameless_file()]
        self._files: list[int] = []

    @property
    def fds(self) -> list[int]:
        """For `HeldMemory`."""
        return self._own + self._files

    def collect(self) -> None:
        """Whenever the inbox is readable, and before each fork."""
        with contextlib.suppress(BlockingIOError):
            while True:
                for fd in socket.recv_fds(self.inbox, 1, 1)[1]:
                    os.set_inheritable(fd, False)
                    self._files.append(fd)
        for fd in [fd for fd in self._files if not os.fstat(fd).st_size]:
            self._files.remove(fd)
            os.close(fd)


class HeldMemory:
    """A worker's side. `shared` is one file for all of the host's workers."""

    def __init__(self, fds: list[int]) -> None:
        self._outbox, self.shared, *self.inherited = fds

    def new_file(self) -> int:
        """It is given up once it is empty."""
        fd = _nameless_file()
        os.ftruncate(fd, 1)
        with socket.socket(fileno=os.dup(self._outbox)) as outbox, contextlib.suppress(ConnectionError):
            socket.send_fds(outbox, [b"."], [fd])  # a fork server that has died is reported as that
        return fd


def _nameless_file() -> int:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):  # some builds of Python lack it
        return os.memfd_create("trainwire")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
