"""Imports the framework once per host, and forks a worker on each request.

It runs no user code, so it holds no thread pool or CUDA context that a fork would break. When its agent
goes, by whatever means, it takes the workers with it.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from trainwire._agent.worker.forking import gpus_have_started
from trainwire._agent.worker.held_memory import HeldMemory, MemoryHolder
from trainwire._agent.worker.process import run_worker
from trainwire._agent.worker.slurm import WARNING_SIGNALS

REQUEST = struct.Struct("!i")  # a worker's serial number, sent with its descriptors
NOTICE = struct.Struct("!iii")  # a kind, a serial number, and a process id or an exit code
FORKED, EXITED = 1, 2
CHECK = -1  # in place of a serial number, for the process of the check before training

# The path is set before any import, so that a file in the working directory shadows nothing by accident.
_BOOT = "import sys; sys.path[:] = sys.argv[4:]; from trainwire._agent.fork_server import main; main()"
_BOOT_WORKER = _BOOT.replace("main", "main_after_exec")


def launch(
    control: socket.socket,
    output_fd: int,
    scratch: Path,
    preload: str,
    path: list[str],
    cwd: str,
    env: dict[str, str],
    shares_stdin: bool,
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        _command(control.fileno(), scratch, preload, path),
        stdin=None if shares_stdin else subprocess.DEVNULL,
        stdout=output_fd,
        stderr=output_fd,
        pass_fds=[control.fileno()],
        cwd=cwd,
        env=env,
        start_new_session=True,  # Ctrl-C is for the driver, which then stops things in order
    )


def _command(control_fd: int, scratch: Path, preload: str, path: list[str]) -> list[str]:
    return [sys.executable, "-u", "-c", _BOOT, str(control_fd), str(scratch), preload, *path]


def main() -> None:
    control_fd, scratch, preload = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    # Collections during the import find nothing, and afterwards would copy the pages that workers share.
    gc.disable()
    if preload and not _preload(preload, control_fd):
        os.execv(sys.executable, _command(control_fd, scratch, "", sys.argv[4:]))
    gc.freeze()
    gc.enable()
    path = sys.argv[4:]
    del sys.argv[1:]
    must_exec = gpus_have_started()  # by Python's own start, as through a sitecustomize or LD_PRELOAD

    holder = MemoryHolder()
    with socket.socket(fileno=control_fd) as control, holder.inbox:
        forked = _serve(control, holder)
    if forked is None:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)
    serial, fds = forked
    if must_exec:
        for fd in fds + holder.fds:
            os.set_inheritable(fd, True)
        arguments = [str(serial), str(scratch), json.dumps([fds, holder.fds]), *path]
        os.execv(sys.executable, [sys.executable, "-u", "-c", _BOOT_WORKER, *arguments])
    _run_forked(scratch, serial, fds, holder.fds)


def _preload(preload: str, control_fd: int) -> bool:
    """Returns whether this process may still fork."""
    name, _, function = preload.partition(":")
    module = importlib.import_module(name)
    if hasattr(module, "preload_for_check") and module.preload_for_check():
        with socket.socket(fileno=os.dup(control_fd)) as control:
            _run_check_if_asked(control)
    return bool(getattr(module, function or "preload")())


def _run_check_if_asked(control: socket.socket) -> None:
    """So that it neither waits for the rest of the import, nor is timed beside it."""
    with contextlib.suppress(BlockingIOError, ConnectionError):
        if control.recv(REQUEST.size, socket.MSG_PEEK | socket.MSG_DONTWAIT) == REQUEST.pack(CHECK):
            (fd,) = socket.recv_fds(control, REQUEST.size, 1)[1]
            if (pid := os.fork()) == 0:
                os.setsid()
                _run_check(fd)
            os.close(fd)
            os.waitpid(pid, 0)
            _kill_group(pid)


def _run_check(fd: int) -> NoReturn:
    from trainwire._agent.check.host import serve

    serve(fd, in_background=False)


def main_after_exec() -> None:
    serial, scratch, (fds, held) = int(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
    del sys.argv[1:]
    for fd in fds + held:
        os.set_inheritable(fd, False)
    _run_forked(scratch, serial, fds, held)


def _run_forked(scratch: Path, serial: int, fds: list[int], held: list[int]) -> None:
    if serial == CHECK:
        _run_check(fds[0])
    stdout, stderr, messages, lifeline, orders, *store = fds
    _die_with(lifeline)
    for fd, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(fd, standard)
        os.close(fd)
    run_worker(scratch, serial, messages, orders, store[0] if store else None, HeldMemory(held))


def _serve(control: socket.socket, holder: MemoryHolder) -> tuple[int, list[int]] | None:
    """Returns a serial number and its descriptors in each new worker, and None in the server when the agent goes."""
    serials: dict[int, int] = {}
    left: list[int] = []  # the groups of workers that ended well; as under torchrun, an upload may outlast the run
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # Some platforms signal every process of a job, and the workers must still be watched while they save.
    outlived = [number for number in WARNING_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    for number in outlived:
        signal.signal(number, lambda *_: None)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    poller = select.poll()  # select() fails on the high descriptors that a busy driver hands over
    for sock in (control, woken, holder.inbox):
        poller.register(sock, select.POLLIN)
    with woken, waker, contextlib.suppress(ConnectionError):
        while True:
            ready = dict(poller.poll())
            holder.collect()
            if woken.fileno() in ready:
                woken.recv(4096)
                _reap(control, serials, left)
            if control.fileno() not in ready:
                continue
            request, fds, _, _ = socket.recv_fds(control, REQUEST.size, 8)
            if not request:
                break
            (serial,) = REQUEST.unpack(request)
            while left:
                _kill_group(left.pop())
            if (pid := os.fork()) == 0:
                os.setsid()
                signal.set_wakeup_fd(-1)
                for number in (signal.SIGCHLD, *outlived):
                    signal.signal(number, signal.SIG_DFL)
                for fd in fds:
                    os.set_inheritable(fd, False)
                return serial, fds
            serials[pid] = serial
            for fd in fds:
                os.close(fd)
            control.sendall(NOTICE.pack(FORKED, serial, pid))
    for pid in serials:
        os.kill(pid, signal.SIGKILL)
        _kill_group(pid)
    for pid in serials:
        os.waitpid(pid, 0)
    return None


def _reap(control: socket.socket, serials: dict[int, int], left: list[int]) -> None:
    for pid in list(serials):
        reaped, status = os.waitpid(pid, os.WNOHANG)
        if reaped:
            if status:
                _kill_group(pid)
            else:
                left.append(pid)
            control.sendall(NOTICE.pack(EXITED, serials.pop(pid), os.waitstatus_to_exitcode(status)))


def _kill_group(leader: int) -> None:
    """Ends what a worker started, such as its DataLoader's processes."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _die_with(lifeline: int) -> None:
    """Has Linux kill this process group when the agent's end of the pipe closes.

    That needs neither the GIL nor the fork server, which is the fallback elsewhere.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        worker = os.getpid()

        @atexit.register  # the last to run; a fork that still holds the pipe must not bring down what the worker leaves
        def disarm() -> None:
            if os.getpid() == worker:
                with contextlib.suppress(OSError):
                    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_NONBLOCK)

    os.set_blocking(lifeline, False)
    with contextlib.suppress(BlockingIOError):
        os.read(lifeline, 1)  # returns only if the agent went before the kernel was told
        os._exit(1)
