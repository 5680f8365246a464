"""Validates stored checkpoints beside the training. The index is its queue, so a resumed run finishes the rest."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

from trainwire._agent.output import LineSplitter
from trainwire._agent.worker.ray_link import variables_for_workers
from trainwire._agent.worker.validation import CALL_FILE, METRICS_FILE, ValidationCall, run_in_ray_task
from trainwire._background import in_background
from trainwire._errors import ControllerError
from trainwire._hosts.select import ENGINE_VARIABLE
from trainwire._net.explain.words import count
from trainwire._run.config.run import ValidationConfig, decode_task
from trainwire._run.storage.checkpoint import ReportedCheckpointStatus as Status
from trainwire._run.storage.checkpoint import checkpoint_at
from trainwire._run.storage.files import read_pieces
from trainwire._run.storage.index import Entry
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.pickling import pack
from trainwire._supervisor.signals import SignalCatcher

_POLL_S = 0.1
_MENTION_EVERY_S = 30.0
_CLOSE_S = 3.0
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from trainwire._agent.worker.validation import main; main()"


class _OverdueError(Exception):
    pass


class Validator:
    def __init__(self, context: RunContext, config: ValidationConfig, signals: SignalCatcher) -> None:
        self._context = context
        self._config = config
        self._signals = signals
        self._checkpoints = context.run.checkpoints
        self._is_on_ray = context.provider.has_ray
        self._deadline = math.inf
        self._is_last_round = threading.Event()
        self._is_cancelled = False
        if config.ray_remote_kwargs and not self._is_on_ray:
            context.recorder.notify("warning: ray_remote_kwargs needs the Ray engine, so this machine validates")
        self._serving = in_background(self._serve)
        self._serving.add_done_callback(lambda _: signals.inbox.put(self._raise_storage_error))  # in the loop

    def finish(self) -> None:
        """Waits for the checkpoints that are left, or for a signal."""
        self._is_last_round.set()
        for tick in itertools.count(1):
            if futures.wait([self._serving], _POLL_S).done:
                break
            if self._signals.caught:
                raise KeyboardInterrupt
            if tick % round(_MENTION_EVERY_S / _POLL_S) == round(1 / _POLL_S):
                self._context.recorder.notify(f"waiting for {count(len(self._pending()), 'validation')}")
        self._raise_storage_error()

    def close(self) -> None:
        """What is unfinished stays pending."""
        self._is_cancelled = True
        self._is_last_round.set()
        futures.wait([self._serving], _CLOSE_S)

    def _raise_storage_error(self) -> None:
        if error := self._serving.exception():
            raise ControllerError(f"Cannot record a validation in {self._context.run.place}: {error}", error)

    def _pending(self) -> list[Entry]:
        return [entry for entry in self._checkpoints.entries if entry.validation]

    def _serve(self) -> None:
        while not self._is_cancelled:
            is_last_round = self._is_last_round.wait(_POLL_S)
            if pending := self._pending():
                self._validate(pending[0])
            elif is_last_round:
                return

    def _validate(self, entry: Entry) -> None:
        metrics: dict[str, Any] = {}
        try:
            task = decode_task(entry.validation, self._config.task_config)
            self._deadline = time.monotonic() + (task.timeout_s or math.inf)
            with self._checkpoints.committing:  # a commit lists its checkpoint before it moves the files in
                checkpoint = checkpoint_at(self._checkpoints.store.place_of(entry))
            call = ValidationCall(self._config.fn, checkpoint, task.fn_kwargs or {})
            is_task = self._is_on_ray and self._config.ray_remote_kwargs
            metrics = self._run_on_ray(call, entry) if is_task else self._run_here(call)
            shown = ", ".join(f"{k}={v:.4g}" if type(v) is float else f"{k}={v}" for k, v in metrics.items())
            status, text = Status.VALIDATED, f"validated {entry.name}: {shown[:200]}"
        except _OverdueError:
            status = Status.VALIDATION_TIMEOUT
            text = f"warning: the validation of {entry.name} was ended after {task.timeout_s:g} s"
        except Exception as error:
            status, text = Status.VALIDATION_FAILED, f"warning: the validation of {entry.name} failed: {error}"
        if self._is_cancelled or not any(kept is entry for kept in self._checkpoints.entries):
            return
        recorder, keep = self._context.recorder, self._context.config.checkpoint_config
        recorder.note("checkpoint_validated", name=entry.name, status=status.value, metrics=metrics)
        recorder.notify(text)
        for old in self._checkpoints.add_validation(entry, status, metrics, keep):
            recorder.note("checkpoint_removed", name=old.name, reason="retention")

    def _wait_until(self, is_done: Callable[[], object]) -> None:
        """`is_done` waits a moment itself."""
        while not is_done():
            if self._is_cancelled or time.monotonic() > self._deadline:
                raise _OverdueError

    def _run_here(self, call: ValidationCall) -> dict[str, Any]:
        # A trainer in the function must not wait for the hosts that have joined this run.
        variables = variables_for_workers() if self._is_on_ray else {ENGINE_VARIABLE: "local"}
        recorder, lines = self._context.recorder, LineSplitter("stdout")

        def pass_on(output: int) -> None:
            data = None
            with open(output, "rb", buffering=0) as pipe:
                while data != b"":
                    data = pipe.read(1 << 16)
                    with recorder.lock:
                        for line in lines.feed(data):
                            recorder.record(None, "validation", line)

        with tempfile.TemporaryDirectory(prefix="trainwire-") as folder:
            Path(folder, CALL_FILE).write_bytes(pack(call))
            with subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, folder, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | variables,
                start_new_session=True,
            ) as process:
                assert process.stdout
                printing, exiting = in_background(pass_on, os.dup(process.stdout.fileno())), in_background(process.wait)
                try:
                    self._wait_until(lambda: futures.wait([exiting], _POLL_S).done)
                finally:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
                futures.wait([printing], _CLOSE_S)
            if not Path(folder, METRICS_FILE).exists():
                raise RuntimeError(f"its process exited with code {process.returncode}")
            return dict(pickle.loads(Path(folder, METRICS_FILE).read_bytes()))

    def _run_on_ray(self, call: ValidationCall, entry: Entry) -> dict[str, Any]:
        import ray

        def run(pieces: list[Any] | None) -> Any:
            task = ray.remote(**self._config.ray_remote_kwargs)(run_in_ray_task).remote(call, pieces)
            try:
                self._wait_until(lambda: ray.wait([task], timeout=_POLL_S)[0])
            except _OverdueError:
                ray.cancel(task, force=True)
                raise
            return ray.get(task)

        if (metrics := run(None)) is None:
            with self._checkpoints.reading(entry) as folder:
                metrics = run([ray.put(piece) for piece in read_pieces(folder)])
        return dict(metrics)
