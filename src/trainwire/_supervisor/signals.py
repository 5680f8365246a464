"""Makes events of the signals that end the driver, and notes a scheduler's warning."""

from __future__ import annotations

import queue
import signal
import threading
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any

from trainwire._agent.worker.preemption import may_take_sigterm
from trainwire._agent.worker.slurm import WARNING_SIGNALS
from trainwire._hosts.slurm_allocation import is_batch_script, is_task
from trainwire._supervisor.callbacks import is_in_callback
from trainwire._supervisor.lifecycle.messages import Signalled

_SAME_SIGNAL_S = 1.0  # `timeout` and shells send one to the process and another to its group


class SignalCatcher:
    """A handler of the user's own is left alone. Only the first of each signal is put off, until the block ends."""

    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.caught: set[int] = set()
        self.warning = 0  # the signal by which a scheduler has said that the job will end
        self._before: dict[int, Any] = {}
        self._caught_at: dict[int, float] = {}

    def __enter__(self) -> SignalCatcher:
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        for number in list(self._before):
            self._restore(number)
        if self.terminated_by:
            signal.raise_signal(self.terminated_by)
        if signal.SIGINT in self.caught and not isinstance(error, KeyboardInterrupt):
            raise KeyboardInterrupt

    @property
    def terminated_by(self) -> int:
        """SIGTERM, or another signal that is handled like it. 0 if none has come."""
        return max(self.caught - {signal.SIGINT}, default=0)

    def start(self, further: Iterable[str] = ()) -> None:
        """`further`: the names of signals to handle like SIGTERM. One that is ignored, as under nohup, stays so."""
        if threading.current_thread() is not threading.main_thread():
            return
        if may_take_sigterm():
            self._before[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._catch)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._before[signal.SIGINT] = signal.signal(signal.SIGINT, self._catch)
        if is_task():  # Slurm sends its warnings to the tasks of srun, so to every host of a joined run
            self.catch_warnings(WARNING_SIGNALS)
        for number in (signal.Signals[name] for name in further):
            if signal.getsignal(number) is signal.SIG_DFL:
                self._before[number] = signal.signal(number, self._catch)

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
        if number in self._caught_at:
            # Slurm sends SIGTERM again when a pre-emption's grace time is over, and still allows its KillWait.
            is_slurms = is_task() or is_batch_script()
            if time.monotonic() - self._caught_at[number] >= _SAME_SIGNAL_S and not is_slurms:
                self._restore(number)
                signal.raise_signal(number)
            return
        self.caught.add(number)
        if number != signal.SIGINT:
            self._caught_at[number] = time.monotonic()
        else:
            self._restore(number)
            if is_in_callback(frame):
                raise KeyboardInterrupt  # the loop makes the same event of it
        self.inbox.put(Signalled(number, time.time()))

    def _restore(self, number: int) -> None:
        before = self._before.pop(number, None)
        if before is not None and signal.getsignal(number) in (self._catch, self._note_warning):
            signal.signal(number, before)
