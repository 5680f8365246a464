"""Imports the framework once per host, and forks a worker on each request.

It runs no user code, so it holds no thread pool or CUDA context that a fork would break. When its agent
goes, by whatever means, it takes the workers with it.
"""

from __future__ import annotations

import contextlib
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

from trainwire._agent.command.runner import run_command
from trainwire._agent.worker.forking import gpus_have_started
from trainwire._agent.worker.held_memory import HeldMemory, MemoryHolder
from trainwire._agent.worker.process import die_with, run_worker
from trainwire._agent.worker.slurm import WARNING_SIGNALS
from trainwire._boot._trainwire_ranks import MAX_DESCRIPTORS, MORE_FOLLOW

REQUEST = struct.Struct("!ii")  # a kind and a worker's serial number, sent with descriptors
# The first three are forked. A process that is adopted from below a command is sent what a fork would inherit.
WORKER, CHECK, RUNNER, ADOPT = range(4)
NOTICE = struct.Struct("!iii")  # a kind, a serial number, and a process id or an exit code
FORKED, EXITED = 1, 2
_NO_WORKER = -1
_PIPES = 5  # of each worker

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
        function, _, libraries = preload.partition(" ")
        os.execv(sys.executable, _command(control_fd, scratch, function if libraries else "", sys.argv[4:]))
    gc.freeze()
    gc.enable()
    path = sys.argv[4:]
    del sys.argv[1:]
    must_exec = gpus_have_started()  # by Python's own start, as through a sitecustomize or LD_PRELOAD

    holder = MemoryHolder()
    with socket.socket(fileno=control_fd) as control, holder.inbox:
        forked = _serve(control, holder, scratch)
    if forked is None:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)
    kind, serial, fds = forked
    if kind == RUNNER:
        run_command(scratch, *fds)
    if must_exec:
        for fd in fds + holder.fds:
            os.set_inheritable(fd, True)
        arguments = [str(serial), str(scratch), json.dumps([kind, fds, holder.fds]), *path]
        os.execv(sys.executable, [sys.executable, "-u", "-c", _BOOT_WORKER, *arguments])
    _run_forked(scratch, kind, serial, fds, holder.fds)


def _preload(preload: str, control_fd: int) -> bool:
    """Returns whether this process may still fork."""
    target, *libraries = preload.split()
    name, _, function = target.partition(":")
    module = importlib.import_module(name)
    if hasattr(module, "preload_for_check") and module.preload_for_check():
        with socket.socket(fileno=os.dup(control_fd)) as control:
            _run_check_if_asked(control)
    return bool(getattr(module, function or "preload")(*libraries))


def _run_check_if_asked(control: socket.socket) -> None:
    """So that it neither waits for the rest of the import, nor is timed beside it."""
    with contextlib.suppress(BlockingIOError, ConnectionError):
        if control.recv(REQUEST.size, socket.MSG_PEEK | socket.MSG_DONTWAIT) == REQUEST.pack(CHECK, 0):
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
    serial, scratch, (kind, fds, held) = int(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
    del sys.argv[1:]
    for fd in fds + held:
        os.set_inheritable(fd, False)
    _run_forked(scratch, kind, serial, fds, held)


def _run_forked(scratch: Path, kind: int, serial: int, fds: list[int], held: list[int]) -> None:
    if kind == CHECK:
        _run_check(fds[0])
    stdout, stderr, messages, lifeline, orders, *store = fds
    die_with(lifeline, -os.getpid())
    for fd, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(fd, standard)
        os.close(fd)
    run_worker(scratch, serial, messages, orders, store[0] if store else None, HeldMemory(held))


def _serve(control: socket.socket, holder: MemoryHolder, scratch: Path) -> tuple[int, int, list[int]] | None:
    """Returns the request and its descriptors in each new process, and None in the server when the agent goes."""
    runners: list[int] = []  # each ends its own command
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
                runners = [pid for pid in runners if not os.waitpid(pid, os.WNOHANG)[0]]
            if control.fileno() not in ready:
                continue
            request, fds, _, _ = socket.recv_fds(control, REQUEST.size, 8)
            if not request:
                break
            kind, serial = REQUEST.unpack(request)
            if kind == ADOPT:
                _hand_over(json.dumps([str(scratch), serial]).encode(), fds, holder.fds)
                continue
            while left:
                _kill_group(left.pop())
            if (pid := os.fork()) == 0:
                os.setsid()
                signal.set_wakeup_fd(-1)
                for number in (signal.SIGCHLD, *outlived):
                    signal.signal(number, signal.SIG_DFL)
                for fd in fds:
                    os.set_inheritable(fd, False)
                return kind, serial, fds
            for fd in fds:
                os.close(fd)
            if kind == RUNNER:
                runners.append(pid)
                continue
            serials[pid] = serial = serial if kind == WORKER else _NO_WORKER
            control.sendall(NOTICE.pack(FORKED, serial, pid))
    for pid in serials:
        os.kill(pid, signal.SIGKILL)
        _kill_group(pid)
    for pid in serials:
        os.waitpid(pid, 0)
    return None


def _hand_over(message: bytes, fds: list[int], held: list[int]) -> None:
    """The last of the `fds` is the process's connection, unless that has gone."""
    for connection in fds[_PIPES:]:
        with socket.socket(fileno=os.dup(connection)) as sock, contextlib.suppress(OSError):
            given = fds[:_PIPES] + held
            for start in range(0, len(given), MAX_DESCRIPTORS):
                is_last = start + MAX_DESCRIPTORS >= len(given)
                socket.send_fds(sock, [message if is_last else MORE_FOLLOW], given[start : start + MAX_DESCRIPTORS])
    for fd in fds:
        os.close(fd)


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
