"""Splits a watcher off from `trainwire exec`, just before that becomes the user's command."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
from dataclasses import dataclass

from trainwire._config import FailureConfig
from trainwire._launchers.terms import Notify
from trainwire._rendezvous.outcome import Aftermath
from trainwire._watch.exits import ForeignProcess


@dataclass(frozen=True)
class WatchOptions:
    name: str | None
    storage_path: str | None
    limits: FailureConfig


def start_watcher(options: WatchOptions, notify: Notify, left: Aftermath) -> None:
    """The watcher is no child of the command, and is in no process group of the job's."""
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{left.watcher}")
            listener.listen(1024)
            command = ForeignProcess(os.getpid())
            if child := os.fork():
                os.waitpid(child, 0)
                return
            try:
                os.setsid()
                if not os.fork():
                    _let_go_of_files()
                    asyncio.new_event_loop().run_until_complete(_watch(options, notify, left, listener, command))
            except Exception as error:
                notify(f"the job is not watched, and goes on: {error}")
            finally:
                os._exit(0)
    except OSError as error:
        notify(f"the job is not watched, and goes on: {error}")


def _let_go_of_files() -> None:
    """A launcher may wait until its pipes close. Only stderr stays, for the verdicts."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if fd != 2 and os.get_inheritable(fd):
                null = os.open(os.devnull, os.O_RDWR)
                os.dup2(null, fd)
                os.close(null)


async def _watch(
    options: WatchOptions, notify: Notify, left: Aftermath, listener: socket.socket, command: ForeignProcess
) -> None:
    # Imported after the fork, so that the command does not wait for it.
    from trainwire._net.probe.prober import Prober
    from trainwire._watch.host import HostWatcher
    from trainwire._watch.messages import Connection

    # A scheduler signals every process of the job. The watcher stays for as long as the command does.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    own_end, leaders_end = socket.socketpair() if left.verdict else (left.sockets[0], None)
    may_kill = options.limits.hang_timeout_s is not None
    host = HostWatcher(await Connection.over(own_end), Prober(left.secret), left.place, may_kill)
    leading = [_lead(options, notify, left, leaders_end)] if leaders_end else []
    await asyncio.gather(host.run(listener, command), *leading)


async def _lead(options: WatchOptions, notify: Notify, left: Aftermath, own: socket.socket) -> None:
    from trainwire._net.saved import to_json
    from trainwire._storage.run_directory import NETWORK_FILE, RunDirectory
    from trainwire._watch.hosts import Hosts
    from trainwire._watch.leader import Leader
    from trainwire._watch.messages import Connection

    def tell(text: str) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone
            notify(text)

    assert left.verdict
    hosts = Hosts([await Connection.over(sock) for sock in (own, *left.sockets)], left.verdict)
    with contextlib.closing(RunDirectory(options.storage_path, options.name, notify=tell)) as run:
        (run.path / NETWORK_FILE).write_text(to_json(left.verdict), encoding="utf-8")
        tell(f"watching the job, run directory {run.place}")
        await Leader(hosts, left.link, run, options.limits, tell).run()
