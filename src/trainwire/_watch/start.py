"""Splits a watcher off from `trainwire exec`, just before that becomes the user's command."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket

from trainwire._hosts.launchers.job import Notify
from trainwire._rendezvous.kept import KeptOpen
from trainwire._run.config import RunConfig
from trainwire._watch.exits import ForeignProcess


def start_watcher(config: RunConfig, notify: Notify, kept: KeptOpen) -> None:
    """The watcher is no child of the command, and is in no process group of the job's."""
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{kept.watcher}")
            listener.listen(1024)
            command = ForeignProcess(os.getpid())
            if child := os.fork():
                os.waitpid(child, 0)
                return
            try:
                os.setsid()
                if not os.fork():
                    _let_go_of_files()
                    asyncio.new_event_loop().run_until_complete(_watch(config, notify, kept, listener, command))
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
    config: RunConfig, notify: Notify, kept: KeptOpen, listener: socket.socket, command: ForeignProcess
) -> None:
    # Imported after the fork, so that the command does not wait for it.
    from trainwire._watch.host import HostWatcher
    from trainwire._watch.messages import WatchConnection

    # A scheduler signals every process of the job. The watcher stays for as long as the command does.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    assert kept.prober
    own_end, leaders_end = socket.socketpair() if kept.verdict else (kept.sockets[0], None)
    may_kill = config.failure_config.hang_timeout_s is not None
    host = HostWatcher(await WatchConnection.over(own_end), kept.prober, kept.place, may_kill)
    leading = [_lead(config, notify, kept, leaders_end)] if leaders_end else []
    await asyncio.gather(host.run(listener, command), *leading)


async def _lead(config: RunConfig, notify: Notify, kept: KeptOpen, own: socket.socket) -> None:
    from trainwire._watch.hosts import Hosts
    from trainwire._watch.leader import Leader
    from trainwire._watch.messages import WatchConnection
    from trainwire._watch.record import RunRecord

    assert kept.verdict
    hosts = Hosts([await WatchConnection.over(sock) for sock in (own, *kept.sockets)], kept.verdict)
    with contextlib.closing(RunRecord(config, kept.verdict, notify)) as record:
        await Leader(hosts, kept.link, record, config.failure_config).run()
