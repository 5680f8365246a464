"""What a run's workers do. Each kind of job says how it starts, ends and fails, so that nobody need ask its kind."""

from __future__ import annotations

import abc
import math
import os
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar

from trainwire._agent.worker.script import call_excepthook, call_training_function
from trainwire._agent.worker.specs import Framework
from trainwire._boot._trainwire_torch import PEER_ERRORS, count_collectives
from trainwire._net.report import Backend


@dataclass(frozen=True)
class Job:
    framework: Framework
    function: bytes = b""  # pickled apart, so that a failure to load it can be reported
    script_folder: str | None = None  # where it imports from; by default, the folder of the driver's own script

    # How it starts
    python_version: ClassVar[str]  # the only one that can run it, or empty
    prefers_own_copy: ClassVar[bool]  # a joined host runs the one that its own command names, not host 0's
    reads_stdin: ClassVar[bool]  # on the driver's own host
    connects_itself: ClassVar[bool]  # its code forms the process group, on a back end of its choice
    output_is_progress: ClassVar[bool]  # since it need make no reports

    # How it ends
    has_result: ClassVar[bool]  # its caller takes a `Result`
    exit_timeout_s: ClassVar[float]  # for its threads and exit handlers, once its code has returned
    terminates_after_failure: ClassVar[bool]  # the other ranks get SIGTERM, and time to end, before they are killed
    is_judged_by_exit_code: ClassVar[bool]  # so os._exit(0) is a success, and a crash in an exit handler a failure

    is_only_watched: ClassVar[bool] = False  # the user's own launcher starts, ends and restarts its workers
    finds_workers: ClassVar[bool] = False  # an agent starts one command, and is told of the workers below it


class WatchedJob(Job):
    """Whatever the user's own launcher runs under `exec`."""

    python_version = ""
    prefers_own_copy = True
    reads_stdin = True
    connects_itself = True
    output_is_progress = False  # its output is left alone

    has_result = False
    exit_timeout_s = math.inf
    terminates_after_failure = False
    is_judged_by_exit_code = False
    is_only_watched = True


@dataclass(frozen=True)
class CommandFramework(Framework):
    """What a command uses is not known, and is nearly always PyTorch."""

    group_backend: Backend | None = None
    can_be_checked = True

    def backend(self, use_gpu: bool, shares_gpu: bool) -> Backend:
        return self.group_backend or ("nccl" if use_gpu and not shares_gpu else "gloo")

    def default_threads(self, workers_on_host: int) -> int:
        """Its launcher's number. Another would add floats in another order, and end with other weights."""
        return 0

    def blames_peer(self, error: BaseException) -> bool:
        return PEER_ERRORS.search(str(error)) is not None

    def count_collectives(self) -> int | None:
        count: int | None = count_collectives()
        return count


class ProgramJob(Job):
    """A program of the user's that runs unmodified, with its own input, process group and exit code."""

    python_version = ""
    prefers_own_copy = True
    reads_stdin = True
    connects_itself = True
    output_is_progress = True

    has_result = False
    exit_timeout_s = math.inf
    terminates_after_failure = True
    is_judged_by_exit_code = True


@dataclass(frozen=True)
class CommandJob(ProgramJob):
    """Any command. It runs once on each host, and its exit code says how the job has ended."""

    words: tuple[str, ...] = ()
    is_launcher: bool = False  # torchrun, Accelerate or DeepSpeed itself
    is_python: bool = False  # so it may be a worker itself
    has_given_hosts: bool = True  # or else it runs on this machine for want of any
    default_config: tuple[int, str] | None = None  # Accelerate's on the driver, and where among the words to name it

    finds_workers = True


class PythonJob(Job, abc.ABC):
    """One whose workers an agent forks. The methods run in each of them."""

    @abc.abstractmethod
    def variables(self, error_file: Path) -> dict[str, str]:
        """Those that it gets beside its rank's."""

    @abc.abstractmethod
    def call(self, function: Callable[[], Any]) -> Any: ...

    @abc.abstractmethod
    def is_clean_exit(self, error: SystemExit) -> bool:
        """Whether this one, whose code is 0 or None, counts as returning."""

    @abc.abstractmethod
    def show_error(self, error: BaseException, frames: TracebackType | None) -> None:
        """Lets its own code see an error that it did not catch."""

    @abc.abstractmethod
    def holds_exit_handlers(self) -> bool:
        """Whether they wait until the supervisor lets the worker go."""


class FunctionJob(PythonJob):
    """A trainer's function, as under Ray Train. Its work ends as it returns."""

    python_version = sysconfig.get_python_version()  # its bytecode travels
    prefers_own_copy = False
    reads_stdin = False
    connects_itself = False
    output_is_progress = False

    has_result = True
    exit_timeout_s = 60.0
    terminates_after_failure = False
    is_judged_by_exit_code = False

    def variables(self, error_file: Path) -> dict[str, str]:
        return {}

    def call(self, function: Callable[[], Any]) -> Any:
        return call_training_function(function)

    def is_clean_exit(self, error: SystemExit) -> bool:
        return type(error) is SystemExit

    def show_error(self, error: BaseException, frames: TracebackType | None) -> None:
        """The error goes to the driver alone."""

    def holds_exit_handlers(self) -> bool:
        return True


class ScriptJob(ProgramJob, PythonJob):
    """An unmodified script or module, as under torchrun. Its threads and exit handlers are part of its work."""

    def variables(self, error_file: Path) -> dict[str, str]:
        return {"TORCHELASTIC_ERROR_FILE": os.fspath(error_file)}  # for torch's @record

    def call(self, function: Callable[[], Any]) -> Any:
        return function()

    def is_clean_exit(self, error: SystemExit) -> bool:
        return "lightning" not in type(error).__module__  # it answers SIGTERM with a subclass that has no code

    def show_error(self, error: BaseException, frames: TracebackType | None) -> None:
        call_excepthook(error.with_traceback(frames))

    def holds_exit_handlers(self) -> bool:
        """A peer may be waiting for them. But JAX's is a barrier with a time limit, which must not start early."""
        return "jax" in sys.modules
