"""Makes events of the driver's SIGINT and SIGTERM, and notes a scheduler's warning."""

from __future__ import annotations

import queue
import signal
import threading
import time
from collections.abc import Iterable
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
        self.warning = 0  # the signal by which a scheduler has said that the job will end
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

    def catch_warnings(self, numbers: Iterable[int]) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if signal.getsignal(number) is signal.SIG_DFL:
                    self._before[number] = signal.signal(number, self._note_warning)

    def relay(self, number: int) -> None:
        """From any thread, for a signal that went to the whole job. The driver may or may not get its own as well."""
        if number != signal.SIGTERM:
            self._note_warning(number, None)
        elif number not in self.caught:
            if number in self._before or signal.getsignal(number) is signal.SIG_DFL:
                self.caught.add(number)
            self.inbox.put(Signalled(number, time.time()))

    def _note_warning(self, number: int, frame: FrameType | None) -> None:
        self.warning = self.warning or number

    def _catch(self, number: int, frame: FrameType | None) -> None:
        self._restore(number)
        self.caught.add(number)
        if number == signal.SIGINT and is_in_callback(frame):
            raise KeyboardInterrupt  # the loop makes the same event of it
        self.inbox.put(Signalled(number, time.time()))

    def _restore(self, number: int) -> None:
        before = self._before.pop(number, None)
        if before is not None and signal.getsignal(number) in (self._catch, self._note_warning):
            signal.signal(number, before)
