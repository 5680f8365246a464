"""Work that must not hold up the loop, and the loop's clock."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

Notify = Callable[[str], None]
# Runs the first function in the background, and then gives its result to the second, in the loop.
Spawn = Callable[[Callable[[], Any], Callable[[Any], None]], None]

_LONGEST_TICK_S = 1.0


def in_background(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Unlike an executor's, its thread does not keep the interpreter from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="trainwire-task", daemon=True).start()
    return future


class InOrder:
    """Runs tasks in the background, one after another."""

    def __init__(self) -> None:
        self.last: Future[Any] | None = None
        self._submitting = threading.Lock()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        def after(earlier: list[Future[Any]]) -> T:
            wait(earlier)
            return work()

        with self._submitting:
            self.last = future = in_background(after, [self.last] if self.last else [])
        return future


class AwakeClock:
    """Leaves out time in which the driver itself was stopped or busy, which is no host's fault."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, _LONGEST_TICK_S)
        return self._seconds
