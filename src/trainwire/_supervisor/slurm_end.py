"""Learns that a Slurm job is about to end: from a signal to its steps or to the driver, or from its time limit."""

from __future__ import annotations

import contextlib
import shutil
import signal
import subprocess
import sys
import threading
import time

from trainwire._background import Notify, in_background
from trainwire._hosts import slurm_allocation as slurm
from trainwire._net.explain.words import printable
from trainwire._supervisor.lifecycle.messages import Ending
from trainwire._supervisor.signals import SignalCatcher
from trainwire._worker.slurm import WARNING_SIGNALS

_LEAD_S = 30.0
_LEAD_AT_MOST = 0.1  # of the time limit
_ASK_EVERY_S = 300.0
_TO_BATCH_SCRIPT = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGURG, signal.SIGXCPU)
_LISTENER = """
import os, signal, sys
for number in sys.argv[1:]:
    signal.signal(int(number), lambda number, frame: os.write(1, b"%d\\n" % number))
sys.stdin.read()
"""


class JobEndWatch:
    """Most of Slurm's signals go to steps, so a driver that is in none has a small step of its own listen for them."""

    def __init__(self, allocation: slurm.Allocation | None, signals: SignalCatcher, notify: Notify) -> None:
        """It does nothing outside a Slurm job. `allocation` is the run's, if its hosts are Slurm's."""
        self._job_id = allocation.job_id if allocation else slurm.surrounding_job()
        self._signals = signals
        self._notify = notify
        self._closed = threading.Event()
        self._end_time: float | None = None
        self._is_near_limit = False
        self._listener: subprocess.Popen[str] | None = None
        node = next(iter(allocation.shares)) if allocation else slurm.node_of_batch_script()
        if node and slurm.is_batch_script():
            signals.catch_warnings(_TO_BATCH_SCRIPT)
        if node and shutil.which("srun"):
            self._start_listener(node)
        if node or slurm.is_task():
            in_background(self._watch_time_limit)

    def ending(self) -> Ending | None:
        deadline_ms = int(1000 * self._end_time) if self._end_time else None
        if number := self._signals.warning:
            return Ending(f"Slurm sent job {self._job_id} {signal.Signals(number).name}", deadline_ms, number)
        if self._is_near_limit:
            return Ending(f"Slurm job {self._job_id} is near its time limit", deadline_ms)
        return None

    def close(self) -> None:
        self._closed.set()
        if self._listener and self._listener.stdin:
            self._listener.stdin.close()

    def _start_listener(self, node: str) -> None:
        numbers = [str(number.value) for number in WARNING_SIGNALS]
        command = [*slurm.srun([node], "trainwire-signals", {}), sys.executable, "-I", "-S", "-c", _LISTENER, *numbers]
        try:
            self._listener = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                env=slurm.srun_environment(),
                start_new_session=True,
            )
        except OSError as error:
            self._warn_of_deafness(f"cannot run srun: {error.strerror}")
        else:
            in_background(self._listen, self._listener)

    def _listen(self, listener: subprocess.Popen[str]) -> None:
        assert listener.stdout
        last_words = ""
        with listener.stdout as lines:
            for line in map(str.strip, lines):
                if not line.isdecimal():
                    last_words = line or last_words
                elif not self._closed.is_set():
                    self._signals.relay(int(line))
        if listener.wait() and not (self._closed.is_set() or self._signals.caught):
            self._warn_of_deafness(last_words)

    def _warn_of_deafness(self, reason: str) -> None:
        self._notify(f"warning: signals that Slurm sends to the job's steps will go unheard: {printable(reason)}")

    def _watch_time_limit(self) -> None:
        """It asks again before it gives notice, since a limit can be extended."""
        while not self._closed.is_set():
            pause_s = _ASK_EVERY_S
            with contextlib.suppress(slurm.SlurmError):
                record = slurm.job_record(self._job_id)
                start, end = (slurm.field_of(record, name) for name in ("StartTime", "EndTime"))
                is_limited = (
                    start.isdecimal() and end.isdecimal() and slurm.field_of(record, "TimeLimit") != "UNLIMITED"
                )
                self._end_time = int(end) if is_limited else None
                if is_limited:
                    pause_s = int(end) - min(_LEAD_S, _LEAD_AT_MOST * (int(end) - int(start))) - time.time()
                if pause_s <= 0:
                    self._is_near_limit = not _allows_overtime(slurm.field_of(record, "Partition"))
                    return
            self._closed.wait(min(pause_s, _ASK_EVERY_S) if pause_s > 0 else _LEAD_S)


def _allows_overtime(partition: str) -> bool:
    minutes = slurm.field_of(slurm.scontrol("show", "partition", partition), "OverTimeLimit")
    if minutes in ("", "NONE"):
        minutes = slurm.field_of(slurm.scontrol("show", "config"), "OverTimeLimit")
    return minutes not in ("", "0")
