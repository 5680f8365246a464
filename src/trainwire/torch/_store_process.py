"""Serves a script's store from a process of its own, as torchrun's agent does.

So the worker need not import PyTorch before the script does, and the script may replace itself with `os.exec`.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import traceback

from trainwire._agent.worker.specs import WorkerSpec
from trainwire._agent.worker.threads import start_thread


def start_store(spec: WorkerSpec, listening_fd: int, timeout_s: float, on_demand: bool) -> None:
    """The process ends with the worker."""
    worker = os.getpid()
    if child := os.fork():
        os.close(listening_fd)
        os.waitpid(child, 0)
        return
    try:
        if os.fork() == 0:  # a grandchild, which a script that waits for all its children does not see
            start_thread(lambda: _exit_after(worker))
            _serve(spec, listening_fd, timeout_s, on_demand)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _exit_after(worker: int) -> None:
    """The group of a worker that ends well is not killed."""
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(worker).wait()
    os._exit(0)


def _serve(spec: WorkerSpec, listening_fd: int, timeout_s: float, on_demand: bool) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a script that saves on one of these may still need the store
    if on_demand:
        poller = select.poll()
        poller.register(listening_fd, select.POLLIN)
        poller.poll()
    from trainwire.torch._process_group import open_store

    open_store(spec, listening_fd, timeout_s)
    while True:
        signal.pause()
