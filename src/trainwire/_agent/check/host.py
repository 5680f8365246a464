"""A host's process of the check. It imports PyTorch once, and starts a process for each device in each round."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import socket
import traceback
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from msgspec.structs import replace

from trainwire._agent.resources import visible_gpus
from trainwire._agent.worker.forking import import_torch_for_workers
from trainwire._agent.worker.specs import inherited_variables
from trainwire._boot._trainwire_nccl import users_settings
from trainwire._net.messages import CheckProgress, JoinGroup, RankProgress, StartCheck
from trainwire._net.probe import sockets


def serve(fd: int, in_background: bool = True) -> NoReturn:
    if in_background and os.fork():  # so that nobody needs to wait for a process that a device may keep from ending
        os._exit(0)
    try:
        _answer(Connection(fd))
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def _answer(connection: Connection) -> None:
    """Until the connection closes."""
    with contextlib.suppress(EOFError, ConnectionError):
        start = connection.recv()
        try:
            host = _CheckedHost(start)
        except Exception as error:
            lacks_torch = isinstance(error, ModuleNotFoundError) and error.name == "torch"
            connection.send(CheckProgress(error=f"{type(error).__name__}: {error}", lacks_torch=lacks_torch))
            return
        with contextlib.closing(host):
            while True:
                connection.send(host.progress)
                ready = wait([connection, *host.pipes])
                for pipe in [pipe for pipe in host.pipes if pipe in ready]:
                    host.hear(pipe)
                if connection in ready:
                    request = connection.recv()
                    host.close()
                    if isinstance(request, JoinGroup):
                        host.join(request)


class _CheckedHost:
    def __init__(self, start: StartCheck) -> None:
        if "NCCL_DEBUG" not in users_settings(os.environ):  # errors are reported, and peers' warnings are noise
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), 1)
                os.dup2(null.fileno(), 2)
        self._processes: Any = multiprocessing.get_context("fork" if import_torch_for_workers() else "spawn")
        os.environ.update(inherited_variables(replace(start.pin, expects_fabric=False), ""))  # it reads the log itself
        self._start = start
        self._gpus: list[int | None] = [*start.gpus]
        if not self._gpus and start.backend == "nccl":
            self._gpus = [*range(len(visible_gpus()))]
            if not self._gpus:
                raise RuntimeError("NCCL needs a GPU, and this host shows none")
        self._gpus = self._gpus or [None]
        self._listener = self._listen()
        self.pipes: dict[Connection, tuple[int, Any]] = {}
        self.progress = CheckProgress(len(self._gpus), self._listener.getsockname()[1])

    def join(self, group: JoinGroup) -> None:
        with self._listener as listener:
            for index, gpu in enumerate(self._gpus):
                ours, theirs = self._processes.Pipe(duplex=False)
                rank = group.first_rank + index
                arguments = (theirs, self._start.backend, gpu, rank, group, listener if rank == 0 else None)
                process = self._processes.Process(target=_run_rank, args=arguments)
                with theirs:
                    process.start()
                self.pipes[ours] = (index, process)
        self._listener = self._listen()
        ranks = (RankProgress(),) * len(self._gpus)
        self.progress = CheckProgress(len(ranks), self._listener.getsockname()[1], group.round, ranks)

    def hear(self, pipe: Connection) -> None:
        index, process = self.pipes[pipe]
        ranks = list(self.progress.ranks)
        try:
            ranks[index] = pipe.recv()
        except EOFError:
            del self.pipes[pipe]
            pipe.close()
            process.join(1)
            if not ranks[index].is_done:
                ranks[index] = replace(ranks[index], error=_death(process.exitcode))
        self.progress = replace(self.progress, ranks=tuple(ranks))

    def close(self) -> None:
        for _, process in self.pipes.values():
            process.kill()
        while self.pipes:
            pipe, (_, process) = self.pipes.popitem()
            process.join(5)  # for its GPU memory
            pipe.close()

    def _listen(self) -> socket.socket:
        return sockets.listen_within(self._start.pin.ips[0], self._start.pin.ports)


def _run_rank(pipe: Connection, *arguments: Any) -> None:
    from trainwire._agent.check.rank import check_rank

    for progress in check_rank(*arguments):
        pipe.send(progress)
    # Its peers may still need it. It is killed at the end of the round, unless its parent has died.
    wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
    os._exit(0)


def _death(code: int | None) -> str:
    if code is not None and code < 0:
        return f"its process was killed: {signal.strsignal(-code)}"
    return f"its process exited with code {code}"
