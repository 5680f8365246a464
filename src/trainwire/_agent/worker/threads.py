"""Threads and waits that the user's code cannot upset.

A Python signal handler runs on top of the main thread, between any two of its instructions. If that thread is inside
`threading.Event`, `Future` or `Thread.start` just then, it holds a lock, and whoever needs that lock waits for ever.
"""

from __future__ import annotations

import _thread
from collections.abc import Callable


def start_thread(function: Callable[[], object]) -> None:
    """A daemon that `threading.enumerate()` does not list, so a script that joins all threads does not wait for it."""
    _thread.start_new_thread(function, ())


class Latch:
    """An event that is set once."""

    def __init__(self) -> None:
        self.is_set = False
        self._lock = _thread.allocate_lock()
        self._lock.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._lock.release()

    def wait(self) -> None:
        # A waiter gets the lock only once the latch is set, so a handler on top of it never asks for the lock.
        if not self.is_set:
            with self._lock:
                pass
