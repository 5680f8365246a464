"""The life of one worker, from just after the fork."""

from __future__ import annotations

import contextlib
import os
import pickle
import runpy
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from trainwire._worker import context, ray_link
from trainwire._worker.events import Connected, Loaded, Raised, Returned, Sender
from trainwire._worker.reporter import Reporter
from trainwire._worker.specs import Framework, WorkerSpec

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


def spec_file(scratch: Path, rank: int) -> Path:
    return scratch / f"rank{rank}.pickle"


def run_worker(scratch: Path, rank: int, messages_fd: int, release_fd: int, store_fd: int | None) -> None:
    spec: WorkerSpec = pickle.loads(spec_file(scratch, rank).read_bytes())
    job: Job = pickle.loads(job_file(scratch).read_bytes())
    sender, pid = Sender(messages_fd), os.getpid()
    os.environ.update(spec.variables())
    context.activate(spec, Reporter(spec, sender))

    outcome: Returned | Raised
    try:
        outcome = Returned(_pickle_result(_train(job, spec, sender, store_fd), spec.rank))
    except BaseException as error:
        if os.getpid() != pid:  # a process that the user's code forked is on its way out
            raise
        exited_cleanly = isinstance(error, SystemExit) and error.code in (None, 0)
        outcome = Returned(None) if exited_cleanly else _describe(error, job.framework)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    sender.send(outcome)

    # Leaving now would break the peers' connections, and their errors would bury this outcome.
    os.read(release_fd, 1)
    job.framework.disconnect()


def _train(job: Job, spec: WorkerSpec, sender: Sender, store_fd: int | None) -> Any:
    function: Callable[[], Any] = pickle.loads(job.function)
    if "ray" in sys.modules:
        ray_link.join_cluster()
    sender.send(Loaded(os.getpid()))
    job.framework.connect(spec, store_fd)
    sender.send(Connected())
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


def _describe(error: BaseException, framework: Framework) -> Raised:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OWN_FRAMES):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    summary = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0].strip()
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = None
    return Raised(_valid_text(summary), _valid_text(text), pickled, framework.blames_peer(error))


def _valid_text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
