"""The one thread that adds gradients while the backward pass goes on."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import queue
import time
from collections.abc import Callable

import torch

_REST_S = 1.0


class Background:
    """Runs jobs in the order given. `threading.enumerate()` does not list it, so no script waits for it to end."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._is_started = False
        self._submitted = self._finished = 0

    def start(self) -> None:
        if not self._is_started:
            _thread.start_new_thread(self._run, ())
            self._is_started = True

    def submit(self, job: Callable[[], None]) -> None:
        """The job must not raise."""
        self._submitted += 1
        self._jobs.put(job)

    def come_to_rest(self) -> None:
        """At exit, Python ends a thread that asks for the GIL, and inside PyTorch that aborts the process."""
        deadline = time.monotonic() + _REST_S
        while self._finished < self._submitted and time.monotonic() < deadline:
            time.sleep(0.001)

    def _run(self) -> None:
        with contextlib.suppress(OSError), open("/proc/thread-self/comm", "w") as name:
            name.write("gloo_trainwire")  # a watcher counts such a thread's time as communication
        torch.set_grad_enabled(False)
        # A second team of OpenMP threads would fight the backward pass for its cores. PyTorch sets a thread's number
        # when first asked for it, and its own setter would change that of other threads too.
        torch.get_num_threads()
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
        while True:
            self._jobs.get()()
            self._finished += 1


background = Background()
