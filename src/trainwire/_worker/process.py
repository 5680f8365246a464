"""The life of one worker, from just after the fork."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import runpy
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from trainwire._ports import obey_rules
from trainwire._storage.metrics import valid_text
from trainwire._worker import context, ray_link  # noqa: F401 - or a signal handler could find `context` half imported
from trainwire._worker.events import Connected, Loaded, Raised, Returned
from trainwire._worker.link import Link
from trainwire._worker.session import Session
from trainwire._worker.specs import Framework, WorkerSpec
from trainwire._worker.stacks import allow_dumps

_OWN_FRAMES = (str(Path(__file__).parent), "<frozen runpy>", runpy.__file__)


@dataclass(frozen=True)
class Job:
    framework: Framework
    function: bytes  # pickled apart, so that a failure to load it can be reported
    script_folder: str | None = None  # set for a script, whose working directory then travels too

    @property
    def is_script(self) -> bool:
        return self.script_folder is not None


def job_file(scratch: Path) -> Path:
    return scratch / "job.pickle"


def spec_file(scratch: Path, serial: int) -> Path:
    return scratch / f"worker{serial}.pickle"


def stack_file(scratch: Path, serial: int) -> Path:
    return scratch / f"worker{serial}.stack"


def run_worker(scratch: Path, serial: int, messages_fd: int, orders_fd: int, store_fd: int | None) -> None:
    spec: WorkerSpec = pickle.loads(spec_file(scratch, serial).read_bytes())
    job: Job = pickle.loads(job_file(scratch).read_bytes())
    os.environ.update(spec.variables())
    obey_rules()
    allow_dumps(stack_file(scratch, serial))
    session, pid = Session(spec, job.framework, Link(messages_fd, orders_fd)), os.getpid()
    # An agent may have it ignored or, on Ray, blocked.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    # Runs after the user's threads and exit handlers, which may still need their peers.
    atexit.register(lambda: job.framework.disconnect() if os.getpid() == pid else None)

    outcome: Returned | Raised
    try:
        outcome = Returned(_pickle_result(_train(job, session, store_fd), spec.rank))
    except BaseException as error:
        if os.getpid() != pid:  # a process that the user's code forked is on its way out
            raise
        # Lightning answers SIGTERM with a subclass that has no code.
        exited_cleanly = type(error) is SystemExit and error.code in (None, 0)
        outcome = Returned(None) if exited_cleanly else describe_error(error, job.framework)
    try:
        if isinstance(outcome, Returned):
            session.reporter.await_uploads()
    except Exception as error:
        outcome = describe_error(error, job.framework)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    session.link.send(outcome)

    # Leaving now would break the peers' connections, and their errors would bury this outcome.
    session.link.released.wait()
    session.preemption.stop_putting_off()


def _train(job: Job, session: Session, store_fd: int | None) -> Any:
    listener = session.activate()
    job.framework.prepare(session.spec, store_fd)
    function: Callable[[], Any] = pickle.loads(job.function)
    if "ray" in sys.modules:
        ray_link.join_cluster()
    session.link.send(Loaded(os.getpid(), listener))
    job.framework.connect(session.spec, store_fd)
    session.link.send(Connected())
    return function()


def _pickle_result(value: Any, rank: int) -> bytes | None:
    if rank != 0 or value is None:
        return None
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        print(
            f"trainwire: the return value cannot be pickled, so Result.return_value is None: {error}", file=sys.stderr
        )
        return None


def describe_error(error: BaseException, framework: Framework) -> Raised:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OWN_FRAMES):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    summary = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0].strip()
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = None
    return Raised(valid_text(summary), valid_text(text), pickled, framework.blames_peer(error))
