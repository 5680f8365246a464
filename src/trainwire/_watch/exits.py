"""Follows a process that is not our child to its end."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import struct

import psutil

from trainwire._net.inventory import read_kernel_file

_POLL_S = 0.1
_EXIT_CODE_FIELD = 49  # of /proc/PID/stat, counted from the state
# Linux 6.15's PIDFD_GET_INFO, and the two fields of its `struct pidfd_info` that matter here.
_GET_INFO = 0xC040FF0B
_INFO = struct.Struct("=Q52xi")
_INFO_EXIT = 1 << 3


class ForeignProcess:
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

    async def wait(self) -> int | None:
        """The exit code, negative for a signal. An older Linux says it only until the parent has asked."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        if self._fd >= 0:
            loop.add_reader(self._fd, ended.set)
            try:
                await ended.wait()
            finally:
                loop.remove_reader(self._fd)
        while self._fd < 0 and self._status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            await asyncio.sleep(_POLL_S)
        status = self._status_of_zombie()
        if status is None:
            status = self._status_by_descriptor()
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
        return None if status is None else os.waitstatus_to_exitcode(status)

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
