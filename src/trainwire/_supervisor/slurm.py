"""A run inside a Slurm job: learning that the job is about to end, and finding the run again after a requeue."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainwire._agent.worker.slurm import WARNING_SIGNALS
from trainwire._background import Notify, in_background
from trainwire._hosts import slurm_allocation as slurm
from trainwire._net.explain.words import printable
from trainwire._supervisor.lifecycle.messages import Ending
from trainwire._supervisor.signals import SignalCatcher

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
_ONE_START = ("SLURM_RESTART_COUNT", "SLURM_JOB_START_TIME", "SLURMD_NODENAME", "SLURM_TASK_PID")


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


# Names the unnamed runs of a Slurm batch job, so that each finds its own checkpoints after a requeue. A script may
# start several runs, and Slurm reuses job ids. So the id alone will not do: each run gets a new name, which is kept
# under its command, its config and its place among the runs that are alike in both.


def name_in_job(job_id: str, train_loop_config: Mapping[str, Any] | None, notify: Notify) -> str:
    name = f"slurm-{job_id}-{secrets.token_hex(3)}"
    try:
        task = [os.environ["SLURM_STEP_ID"], os.environ.get("SLURM_PROCID")] if slurm.is_task() else []
        record = _claim_record(job_id, _digest([os.getcwd(), sys.argv, _plain(train_loop_config), *task]))
        if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and record.exists():
            return record.read_text(encoding="utf-8").strip() or name
        record.write_text(name, encoding="utf-8")
    except OSError as error:
        notify(f"warning: if the job is requeued, this run resumes only if you give it a name: {error}")
    return name


def _claim_record(job_id: str, kind: str) -> Path:
    """The first of its kind that no other run has taken since the batch script began."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "trainwire" / "slurm" / f"{os.environ.get('SLURM_CLUSTER_NAME', 'cluster')}-{job_id}"
    folder.mkdir(parents=True, exist_ok=True)
    start = _digest([os.environ.get(name) for name in _ONE_START])
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (folder / f"{kind}-{number}.taken-{start}").touch(exist_ok=False)
            break
    return folder / f"{kind}-{number}"


def _plain(config: Mapping[str, Any] | None) -> str:
    """Other objects count by their type, since their text may hold an address."""
    try:
        return json.dumps(config, skipkeys=True, default=lambda value: type(value).__name__)
    except ValueError:  # it contains itself
        return ""


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
