"""Work that must not hold up the watch."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from trainwire._engines.base import P, T

_LONGEST_TICK_S = 1.5


def in_background(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Unlike an executor's, its thread does not keep the interpreter from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class AwakeClock:
    """Leaves out time in which the driver itself was stopped or busy, which is no worker's fault."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, _LONGEST_TICK_S)
        return self._seconds
