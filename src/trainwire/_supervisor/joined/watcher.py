"""The process that `exec` splits off on each host. It joins the others and is the host's agent, or the supervisor.

It is no child of the command, and in no process group of the job's, so the job does not depend on it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from concurrent import futures
from typing import BinaryIO

import msgspec

from trainwire._agent.command.finder import ForeignProcess
from trainwire._agent.protocol.events import CommandEnded, Found
from trainwire._background import Notify, in_background
from trainwire._boot._trainwire_training.watch import on_wrong
from trainwire._errors import ControllerError
from trainwire._hosts.joined.commands import CommandProvider
from trainwire._net.explain.verdict import NetworkVerdict
from trainwire._net.timing import TimedLink
from trainwire._run.config import RunConfig
from trainwire._supervisor.joined.meeting import Meeting
from trainwire._supervisor.joined.placing import Admission, admit

_LAST_WORDS_S = 2.0
_MEETS = b"+"  # from then on, the other hosts may count on this watcher
_NOT_WATCHED = "the job is not watched, and goes on"


def meet_in_watcher(meeting: Meeting, config: RunConfig, notify: Notify) -> Admission | None:
    """None if there can be no watcher, and this process has to meet the others itself."""
    command, (reading, writing) = ForeignProcess(os.getpid()), os.pipe()
    with open(reading, "rb") as from_watcher:
        with open(writing, "wb") as to_command:
            try:
                child = os.fork()
            except OSError as error:
                notify(f"{_NOT_WATCHED}: {error}")
                return None
            if not child:
                try:
                    os.setsid()
                    if not os.fork():
                        _meet_and_watch(meeting, config, command, to_command, notify)
                except Exception as error:
                    notify(f"the watcher has failed: {error!r}")
                finally:
                    os._exit(0)
        with contextlib.suppress(ChildProcessError):  # where SIGCHLD is ignored
            os.waitpid(child, 0)
        if not from_watcher.read(len(_MEETS)):
            notify(_NOT_WATCHED)
            return None
        if not (said := from_watcher.read()):
            raise ControllerError("The command was not started: the process that meets the other hosts has ended.")
    return msgspec.msgpack.decode(said, type=Admission)


def _meet_and_watch(
    meeting: Meeting, config: RunConfig, command: ForeignProcess, to_command: BinaryIO, notify: Notify
) -> None:
    def leave_unless_started(_: object) -> None:
        if not to_command.closed:
            os._exit(0)

    _let_go_of_files()
    # A scheduler signals every process of the job. The watcher stays for as long as the command does.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    exit_code = in_background(command.wait)
    exit_code.add_done_callback(leave_unless_started)
    to_command.write(_MEETS)
    to_command.flush()
    measured: list[tuple[NetworkVerdict, TimedLink | None]] = []
    admission = admit(meeting, lambda *found: measured.append(found))
    ended = None
    with to_command:
        try:
            if admission.starts_watcher and admission.placing:
                place = (admission.placing.rank, admission.placing.size)
                may_kill = config.failure_config.hang_timeout_s is not None or on_wrong(os.environ) == "fail"
                ended = meeting.agent.watch(admission.watcher, exit_code, place, may_kill)
            else:
                meeting.close()
        except (OSError, RuntimeError) as error:  # out of descriptors or threads
            notify(f"{_NOT_WATCHED}: {error}")
        to_command.write(msgspec.msgpack.encode(admission))
    if ended and meeting.hosts and _finds_worker(meeting.hosts):
        from trainwire._supervisor.run import watch_command  # only now, so that the command's start pays nothing

        watch_command(meeting.hosts, measured[0], config)
    elif ended and meeting.following:
        futures.wait([ended, meeting.following], return_when=futures.FIRST_COMPLETED)  # type: ignore[arg-type]
        futures.wait([meeting.following], _LAST_WORDS_S)


def _finds_worker(hosts: CommandProvider) -> bool:
    """Waits for the first, or for this host's command to end. A command that starts none leaves no run directory."""
    news = threading.Event()
    for client in hosts.clients:
        client.wake = news.set
    while True:
        news.clear()
        heard = [[type(event) for _, event in client.peek_events()] for client in hosts.clients]
        if any(Found in kinds for kinds in heard):
            return True
        if CommandEnded in heard[0] or hosts.clients[0].loss:
            return False
        for host in (host for host, kinds in enumerate(heard) if CommandEnded in kinds):
            hosts.release(str(host))  # its launcher may be waiting for the watcher's end
        news.wait()


def _let_go_of_files() -> None:
    """A launcher may wait until its pipes close. Only stderr stays, for the verdicts."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if fd != 2 and os.get_inheritable(fd):
                null = os.open(os.devnull, os.O_RDWR)
                os.dup2(null, fd)
                os.close(null)
