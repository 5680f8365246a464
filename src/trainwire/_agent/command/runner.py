"""The parent of a command. It takes in the command's orphans, so that it can end them all when its agent goes.

Launchers start their workers in sessions of their own, where a signal to the command's group would miss them.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil

from trainwire._agent.worker.slurm import WARNING_SIGNALS
from trainwire._agent.worker.threads import start_thread

_PR_SET_CHILD_SUBREAPER = 36
_NOT_FOUND, _NOT_RUNNABLE = 127, 126  # as in a shell


class Invocation(msgspec.Struct):
    words: list[bytes]
    environ: dict[bytes, bytes]


def invocation_file(scratch: Path) -> Path:
    return scratch / "command.msgpack"


def run_command(scratch: Path, stdout: int, stderr: int, control_fd: int) -> NoReturn:
    """Each byte from the agent is a signal to send. The agent gets the exit code, and the end once nothing is left."""
    invocation = msgspec.msgpack.decode(invocation_file(scratch).read_bytes(), type=Invocation)
    control = socket.socket(fileno=control_fd)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in WARNING_SIGNALS:  # the command gets the default for a signal that has a handler here
        if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGINT:
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    try:
        command = subprocess.Popen(
            invocation.words, stdout=stdout, stderr=stderr, env=invocation.environ, start_new_session=True
        )
    except OSError as error:
        os.write(stderr, os.fsencode(f"{os.fsdecode(invocation.words[0])}: {_cause(error, invocation)}\n"))
        control.sendall(b"%d\n" % (_NOT_FOUND if error.errno == errno.ENOENT else _NOT_RUNNABLE))
        os._exit(0)
    signal.signal(signal.SIGTERM, lambda number, _: _signal_group(command.pid, number))
    start_thread(lambda: _obey(control, command))
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == command.pid:
                command.returncode = os.waitstatus_to_exitcode(status)
                with contextlib.suppress(OSError):
                    control.sendall(b"%d\n" % command.returncode)
    os._exit(0)


def _cause(error: OSError, invocation: Invocation) -> str:
    if error.errno != errno.ENOENT:
        return str(error.strerror)
    if os.path.exists(invocation.words[0]):
        return "the program that its first line names is not found"
    return f"command not found. It is neither beside {sys.executable} nor on the PATH"


def _obey(control: socket.socket, command: subprocess.Popen[bytes]) -> None:
    order = b""
    with contextlib.suppress(OSError):
        while (order := control.recv(1)) and order[0] != signal.SIGKILL:
            _signal_group(command.pid, order[0])
    if not order and command.returncode == 0:  # as under the plain launcher, an upload may outlast the run
        os._exit(0)
    while True:  # until the main thread finds no child left
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)
