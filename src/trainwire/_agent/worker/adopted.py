"""The session of a worker that another launcher has started. Python runs the job there, so hooks tell how it ends."""

from __future__ import annotations

import atexit
import functools
import json
import os
import pickle
import sys
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from trainwire._agent.protocol.events import Connected, Loaded, Returned
from trainwire._agent.worker.held_memory import HeldMemory
from trainwire._agent.worker.jobs import CommandFramework
from trainwire._agent.worker.link import AgentPipe
from trainwire._agent.worker.process import await_release, conclude, describe_error, die_with, open_session, spec_file
from trainwire._agent.worker.session import Session


def begin_session(message: bytes, fds: list[int], shared_outputs: list[int]) -> None:
    """`shared_outputs`: the inodes of the command's own. Output that has been led elsewhere stays there."""
    scratch, serial = json.loads(message)
    for fd in fds:
        os.set_inheritable(fd, False)
    stdout, stderr, messages, lifeline, orders, *held = fds
    die_with(lifeline, os.getpid())
    own = dict(zip(shared_outputs, (stdout, stderr), strict=True))
    heard = [standard for standard in (1, 2) if os.fstat(standard).st_ino in own]
    for standard in heard:
        os.dup2(own[os.fstat(standard).st_ino], standard)
    os.close(stdout)
    os.close(stderr)
    spec = pickle.loads(spec_file(Path(scratch), serial).read_bytes())
    link = AgentPipe(messages, orders)
    session = open_session(spec, CommandFramework(), link, HeldMemory(held), Path(scratch), serial)
    _Ending(session, driver_prints_errors=2 in heard)
    link.send(Loaded(os.getpid(), session.activate()))
    link.send(Connected())


class _Ending:
    def __init__(self, session: Session, driver_prints_errors: bool) -> None:
        self._session = session
        self._is_told = False
        self._exit: SystemExit | None = None
        show, leave, leave_now = sys.excepthook, sys.exit, os._exit
        is_quiet = driver_prints_errors and show is sys.__excepthook__

        def show_and_tell(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
            if not is_quiet or os.getpid() != session.pid:
                show(kind, error, frames)
            self._tell(error)

        @functools.wraps(leave)
        def note_and_leave(code: object = None, /) -> NoReturn:
            self._exit = SystemExit(code)
            raise self._exit

        @functools.wraps(leave_now)
        def tell_and_leave_now(status: int) -> NoReturn:
            if status == 0 and os.getpid() == session.pid and not self._is_told:  # an older Linux may not say so
                session.link.send(Returned(None))
            leave_now(status)

        sys.excepthook, sys.exit, os._exit = show_and_tell, note_and_leave, tell_and_leave_now
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        """A hook of the job's own may have replaced ours. If the job caught its exit, its exit code will show that."""
        failed_exit = self._exit if self._exit and self._exit.code not in (None, 0) else None
        self._tell(getattr(sys, "last_value", None) or failed_exit)
        if os.getpid() == self._session.pid:
            await_release(self._session)

    def _tell(self, error: BaseException | None) -> None:
        if not self._is_told and os.getpid() == self._session.pid:
            self._is_told, framework = True, CommandFramework()
            self._session.heartbeat.finish(error)
            conclude(self._session, framework, describe_error(error, framework) if error else Returned(None))
