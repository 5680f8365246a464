"""Gives Python a moment to act when a C++ thread aborts the process, as Gloo's does on a message of the wrong size."""

from __future__ import annotations

import ctypes
import os
import signal
import sys

_SA_RESETHAND = 0x80000000


class _Action(ctypes.Structure):
    """Linux's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )


class AbortDelay:
    """Python's own handlers would run too late, and a ctypes callback could wait for the GIL for ever.

    So the handler is C's `sleep`, which takes the signal's number as its argument: the aborting thread stops for 6 s at
    most, and the process then dies whatever Python does. The kernel clears the handler as it calls it, and keeps its
    flags, which is how another thread can tell.
    """

    def __init__(self) -> None:
        self._libc = ctypes.PyDLL(None)
        self._sleep = ctypes.cast(self._libc.sleep, ctypes.c_void_p).value
        self._before = _Action()
        self._is_set = sys.platform == "linux" and signal.getsignal(signal.SIGABRT) in (signal.SIG_DFL, None)
        if self._is_set:
            ours = _Action(handler=self._sleep, flags=_SA_RESETHAND)
            self._libc.sigaction(signal.SIGABRT, ctypes.byref(ours), ctypes.byref(self._before))
            os.register_at_fork(after_in_child=self.remove)

    def has_begun(self) -> bool:
        if not self._is_set:
            return False
        present = self._present()
        return present.handler is None and bool(present.flags & _SA_RESETHAND)

    def let_abort(self) -> None:
        self._libc.sigaction(signal.SIGABRT, ctypes.byref(self._before), None)
        os.kill(os.getpid(), signal.SIGABRT)

    def remove(self) -> None:
        """A handler that has been set since stays."""
        if self._is_set and self._present().handler == self._sleep:
            self._libc.sigaction(signal.SIGABRT, ctypes.byref(self._before), None)

    def _present(self) -> _Action:
        action = _Action()
        self._libc.sigaction(signal.SIGABRT, None, ctypes.byref(action))
        return action
