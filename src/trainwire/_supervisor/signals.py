"""Makes events of the driver's SIGINT and SIGTERM."""

from __future__ import annotations

import queue
import signal
import threading
import time
from types import FrameType
from typing import Any

from trainwire._supervisor.callbacks import is_in_callback
from trainwire._supervisor.lifecycle.messages import Signalled
from trainwire._worker.preemption import may_take_sigterm


class SignalCatcher:
    """A handler of the user's own is left alone. Only the first of each signal is put off, until the block ends."""

    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.caught: set[int] = set()
        self._before: dict[int, Any] = {}

    def __enter__(self) -> SignalCatcher:
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        for number in list(self._before):
            self._restore(number)
        if signal.SIGTERM in self.caught:
            signal.raise_signal(signal.SIGTERM)
        if signal.SIGINT in self.caught and not isinstance(error, KeyboardInterrupt):
            raise KeyboardInterrupt

    def start(self) -> None:
        if may_take_sigterm():
            self._before[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._catch)
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._before[signal.SIGINT] = signal.signal(signal.SIGINT, self._catch)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        self._restore(number)
        self.caught.add(number)
        if number == signal.SIGINT and is_in_callback(frame):
            raise KeyboardInterrupt  # the loop makes the same event of it
        self.inbox.put(Signalled(number, time.time()))

    def _restore(self, number: int) -> None:
        before = self._before.pop(number, None)
        if before is not None and signal.getsignal(number) == self._catch:
            signal.signal(number, before)
