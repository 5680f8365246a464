"""The life of one worker, from just after the fork."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import logging
import os
import pickle
import runpy
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

import cloudpickle
from msgspec.structs import replace

from trainwire._agent.protocol.events import Connected, Loaded, Logged, NextCall, Raised, Returned
from trainwire._agent.worker import context, ray_link  # noqa: F401 - or a handler could find `context` half imported
from trainwire._agent.worker.debugger import prompt_through
from trainwire._agent.worker.edits import keep_to_snapshot
from trainwire._agent.worker.held_memory import HeldMemory
from trainwire._agent.worker.jobs import PythonJob
from trainwire._agent.worker.link import AgentPipe
from trainwire._agent.worker.session import Session, current_session
from trainwire._agent.worker.slurm import number_as_task
from trainwire._agent.worker.specs import Framework, WorkerSpec
from trainwire._boot._trainwire_loader_dumps import stop_raising_for_loaders
from trainwire._boot._trainwire_metrics import follow_loggers
from trainwire._boot._trainwire_stacks import allow_dumps
from trainwire._boot._trainwire_trainers import follow_trainers
from trainwire._boot._trainwire_watch import WATCHER_VARIABLE
from trainwire._debug import start_debug_log_if_asked
from trainwire._net.ports import obey_rules
from trainwire._run.storage.metrics import to_plain, valid_text

_log = logging.getLogger(__name__)

_OWN_FRAMES = (str(Path(__file__).parent), "<frozen runpy>", runpy.__file__)


def job_file(scratch: Path) -> Path:
    return scratch / "job.pickle"


def spec_file(scratch: Path, serial: int) -> Path:
    return scratch / f"worker{serial}.pickle"


def stack_file(scratch: Path, serial: int) -> Path:
    return scratch / f"worker{serial}.stack"


def open_session(
    spec: WorkerSpec, framework: Framework, link: AgentPipe, held_memory: HeldMemory, scratch: Path, serial: int
) -> Session:
    start_debug_log_if_asked()
    allow_dumps(os.open(stack_file(scratch, serial), os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    session = Session(spec, framework, link, held_memory)
    session.reporter.scratch = scratch
    keep_to_snapshot(spec.project_files, scratch, link.send)
    follow_loggers(lambda metrics: link.send(Logged(time.time(), to_plain(metrics))))
    if spec.resumes_trainers:
        follow_trainers()
    if spec.state_key:  # without a secret, host 0 is not trusted to type code for this one
        prompt_through(link)
    return session


def run_worker(
    scratch: Path, serial: int, messages_fd: int, orders_fd: int, store_fd: int | None, held_memory: HeldMemory
) -> None:
    spec: WorkerSpec = pickle.loads(spec_file(scratch, serial).read_bytes())
    job: PythonJob = pickle.loads(job_file(scratch).read_bytes())
    os.environ.update(spec.variables())
    os.environ.pop(WATCHER_VARIABLE, None)  # under `exec`, one verdict is enough
    number_as_task(spec)
    obey_rules()
    session = open_session(spec, job.framework, AgentPipe(messages_fd, orders_fd), held_memory, scratch, serial)
    pid = os.getpid()
    # An agent may have it ignored or, on Ray, blocked.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    os.environ.update(job.variables(scratch / f"worker{serial}.error.json"))
    outcome: Returned | Raised | None = None
    has_concluded = False

    def leave() -> None:
        if os.getpid() == pid and has_concluded:  # or the driver would not know that this worker waits
            await_release(session)
            if isinstance(outcome, Returned):
                job.framework.disconnect()

    atexit.register(leave)  # it runs after the user's threads and exit handlers, which may still need their peers

    exit_code = 1
    try:
        outcome = Returned(_pickle_result(_train(job, session, store_fd), spec.rank))
        session.heartbeat.finish(None)
    except BaseException as error:
        if os.getpid() != pid:  # a process that the user's code forked is on its way out
            raise
        stop_raising_for_loaders()
        outcome = Returned(None) if _is_clean_exit(error, job) else describe_error(error, job.framework)
        session.heartbeat.finish(error if isinstance(outcome, Raised) else None)
        if isinstance(error, SystemExit):
            exit_code = error.code if isinstance(error.code, int) and error.code % 256 else 1
        else:
            job.show_error(error, _users_frames(error))
    if type(told := conclude(session, job.framework, outcome)) is not type(outcome):
        outcome, exit_code = told, 1
    has_concluded = True

    if job.holds_exit_handlers():
        await_release(session)
    if job.is_judged_by_exit_code and isinstance(outcome, Raised):
        sys.exit(exit_code)


def conclude(session: Session, framework: Framework, outcome: Returned | Raised) -> Returned | Raised:
    """Once the user's code has ended. Returns what the driver is told, which an upload may turn into a failure."""
    if isinstance(outcome, Raised):
        outcome = replace(outcome, holdings=session.heartbeat.holdings_after(outcome.summary))
        in_loader, text = session.heartbeat.explain_by_loader(outcome.summary, outcome.traceback)
        if in_loader:
            outcome = replace(outcome, traceback=valid_text(text), blames_peer=False, in_loader=valid_text(in_loader))
    with contextlib.suppress(KeyboardInterrupt):
        session.at_end(isinstance(outcome, Raised))
    try:
        session.reporter.await_uploads()  # after a failure too, since report() has accepted them
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(outcome, Returned):
            outcome = describe_error(error, framework)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    session.link.send(outcome)
    return outcome


def await_release(session: Session) -> None:
    """Leaving sooner would break the peers' connections, and their errors would bury this worker's outcome."""
    with contextlib.suppress(KeyboardInterrupt):
        session.link.released.wait()
    session.preemption.stop_putting_off()


def _is_clean_exit(error: BaseException, job: PythonJob) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0) and job.is_clean_exit(error)


def _train(job: PythonJob, session: Session, store_fd: int | None) -> Any:
    listener = session.activate()
    spec = session.spec
    _log.debug("addresses %s, store at %s port %d, GPUs %s", spec.pin.ips, spec.store_ip, spec.store_port, spec.gpus)
    job.framework.prepare(session.spec, store_fd)
    function: Callable[[], Any] = pickle.loads(job.function)
    if "ray" in sys.modules:
        ray_link.join_cluster()
    session.link.send(Loaded(os.getpid(), listener))
    job.framework.connect(session.spec, store_fd)
    session.link.send(Connected())
    return job.call(function)


def serve(framework: Framework) -> None:
    """The function that the workers of a WorkerGroup run."""
    link = current_session("serve").link
    last: Returned | Raised | None = None
    while True:
        packed = link.ask(NextCall(last)).payload
        try:
            call = pickle.loads(packed)
            if "ray" in sys.modules:
                ray_link.join_cluster()
            last = Returned(cloudpickle.dumps(call()))
        except Exception as error:
            last = describe_error(error, framework)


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


def _users_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OWN_FRAMES):
        if not frames.tb_next and not isinstance(error, SyntaxError):
            break
        frames = frames.tb_next
    return frames


def _cause_of_exit(error: BaseException) -> BaseException:
    """Hydra, Click and many scripts catch an error, print it, and exit. An exit with a message speaks for itself."""
    cause = error
    while isinstance(cause, SystemExit) and isinstance(cause.code, int) and cause.__context__:
        cause = cause.__context__
    return cause if isinstance(cause, Exception) else error


def describe_error(error: BaseException, framework: Framework) -> Raised:
    error = _cause_of_exit(error)
    text = "".join(traceback.format_exception(type(error), error, _users_frames(error)))
    summary = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0].strip()
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = None
    return Raised(valid_text(summary), valid_text(text), pickled, framework.blames_peer(error))


def die_with(lifeline: int, owner: int) -> None:
    """Has Linux kill this process, or its group for a negative `owner`, when the agent's end of the pipe closes.

    That needs neither the GIL nor the fork server, which is the fallback elsewhere.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, owner)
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
