"""Picks the root cause out of the failures of a run, and words it."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from trainwire._agent.protocol.events import Exited, Raised
from trainwire._diagnosis.gpu_memory import MemoryVerdict, explain_full_gpu
from trainwire._errors import WorkerFailures, WorkerGroupError
from trainwire._net.explain.gpu_errors import KnownError, recognise
from trainwire._net.explain.words import ranks

CLEAN_EXIT = Exited(0, False)
_MEMORY_ADVICE = "Lower the batch size or the number of workers on that host, or give it more memory."
_ERROR_LINE = re.compile(
    r"[\w.]*(Error|Exception)\b|.*(: (error|command not found|not found|Permission denied)\b|No such)"
)
_LOADER_ADVICE = "Lower the loader's num_workers, prefetch_factor or batch size, or give that host more memory."


Kind = Literal["raised", "killed", "host-lost", "network", "hang", "preempted", "resize", "bad-host", "fatal"]


class Fault(Struct, frozen=True):
    """What ends an attempt. `error` is what the user gets if no other follows, as none does if it is fatal."""

    kind: Kind
    error: BaseException
    rank: int | None = None
    host: str | None = None
    is_widespread: bool = False  # another host is as likely to have caused it
    is_hardware: bool = False
    full_gpu_at: int | None = None  # the step at which the job itself has filled a GPU

    @property
    def summary(self) -> str:
        return str(self.error).partition("\n")[0]


class Failure(Struct, frozen=True):
    rank: int | None  # None: the host's fork server
    host: str
    event: Raised | Exited
    last_lines: tuple[str, ...] = ()
    known: KnownError | None = None  # see `known_error`
    is_command: bool = False  # it is the host's command that has ended so, and the rank only stands for it

    @property
    def is_echo(self) -> bool:
        """Whether another worker's death would explain it. NCCL's watchdog aborts when a peer goes."""
        if self.known:
            return self.known.origin == "anywhere"
        return self.event.blames_peer if isinstance(self.event, Raised) else self.event.code == -signal.SIGABRT


def known_error(event: Raised | Exited, last_lines: Sequence[str]) -> KnownError | None:
    """Output counts only for an abort, as of NCCL's watchdog: a script may print an error that it has dealt with."""
    if isinstance(event, Raised):
        return recognise(event.summary)
    return recognise("\n".join(last_lines)) if event.code == -signal.SIGABRT else None


def root_cause(failures: Sequence[Failure]) -> Failure:
    """The first failure that no other explains."""
    return min(failures, key=_indirectness)


def _indirectness(failure: Failure) -> int:
    """How likely it is to have been caused by another. An abort that says nothing may be a rank's own crash."""
    if not failure.is_echo:
        return 1 if failure.is_command else 0
    if isinstance(failure.event, Raised):
        return 3
    return 2 if failure.known else 1


def to_fault(failures: Sequence[Failure]) -> Fault:
    root = root_cause(failures)
    ordered = [root, *(failure for failure in failures if failure is not root)]
    blocks = [f"{_headline(root)}\n\n{_evidence(root)}".strip()]
    memory, full_gpu_at = _full_gpu(root)
    if root.known:
        known = root.known._replace(cause=memory.cause, fix=memory.fix) if memory else root.known
        blocks.append(known.advice)
    others: dict[str, list[int]] = {}
    for failure in ordered[1:]:
        if failure.rank is not None and not failure.is_command:
            what = _echo_words(failure) if failure.is_echo else _what_happened(failure)
            others.setdefault(what, []).append(failure.rank)
    blocks += [f"Afterwards, {ranks(numbers)} {what}" for what, numbers in list(others.items())[:3]]
    causes = {one.rank: (_pickled(one), _headline(one)) for one in ordered if one.rank is not None}
    error = WorkerGroupError("\n\n".join(blocks), WorkerFailures(causes))
    is_widespread = _indirectness(root) > 1 or any(
        one.host != root.host and _indirectness(one) == _indirectness(root) for one in failures
    )
    is_hardware = root.known is not None and root.known.origin == "host"
    kind: Kind = "raised" if isinstance(root.event, Raised) else "killed"
    return Fault(kind, error, root.rank, root.host, is_widespread, is_hardware, full_gpu_at)


def _full_gpu(failure: Failure) -> tuple[MemoryVerdict | None, int | None]:
    if not (isinstance(event := failure.event, Raised) and event.holdings):
        return None, None
    verdict = explain_full_gpu(event.summary, event.holdings)
    return verdict, event.holdings.step if verdict and verdict.is_jobs_own else None


def _pickled(failure: Failure) -> bytes | None:
    return failure.event.exception if isinstance(failure.event, Raised) else None


def _echo_words(failure: Failure) -> str:
    return failure.known.what if failure.known else "lost the connection to a peer"


def _headline(failure: Failure) -> str:
    who = "The process that imports the framework" if failure.rank is None else f"Rank {failure.rank}"
    headline = f"{'The command' if failure.is_command else who} on {failure.host} {_what_happened(failure)}"
    has_chosen_to_exit = isinstance(failure.event, Exited) and failure.event.code > 0
    if has_chosen_to_exit and (cause := next(filter(_ERROR_LINE.match, reversed(failure.last_lines)), "")):
        return f"{headline.removesuffix('.')}, after: {cause[:300]}"
    return headline


def _what_happened(failure: Failure) -> str:
    event = failure.event
    if isinstance(event, Raised):
        if _lost_loader(event):
            return "ran out of memory, and the kernel killed a process of its DataLoader."
        if event.in_loader:
            return f"had a process of its DataLoader that {event.in_loader}."
        first_line = event.summary.partition("\n")[0][:300]
        return f"ran out of memory: {first_line}" if _names_memory(first_line) else f"raised {first_line}"
    if event.out_of_memory:
        return "ran out of memory, and the kernel killed it."
    if failure.known:
        return f"{failure.known.what}, and aborted."
    if event.code >= 0:
        return f"exited with code {event.code}."
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-event.code).name}."
    return f"was killed by signal {-event.code}."


def _names_memory(summary: str) -> bool:
    return "MemoryError" in summary.partition(":")[0] or "can't allocate memory" in summary


def _lost_loader(event: Raised) -> bool:
    return event.out_of_memory and ("DataLoader worker (pid" in event.summary or "SIGKILL" in event.in_loader)


def _has_printed(event: Raised, last_lines: Sequence[str]) -> bool:
    """As Hydra does, before it exits."""
    has_frames = any(line.lstrip().startswith('File "') for line in last_lines)
    return has_frames and event.summary.partition("\n")[0] in last_lines


def _evidence(failure: Failure) -> str:
    if isinstance(failure.event, Raised) and _lost_loader(failure.event):
        return f"{failure.event.traceback.rstrip()}\n\n{_LOADER_ADVICE}"
    if isinstance(failure.event, Raised) and _has_printed(failure.event, failure.last_lines):
        return "Its traceback is in its own output, above and in `trainwire logs`."
    if isinstance(failure.event, Raised):
        return failure.event.traceback.rstrip()
    if failure.event.out_of_memory:
        return _MEMORY_ADVICE
    return "\n".join(["Its last output:", *(f"  {line}" for line in failure.last_lines)]) if failure.last_lines else ""
