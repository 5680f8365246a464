"""The events that the life cycle is told of, and the actions that it asks for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from trainwire._agent.protocol.events import AgreeOnPreemption, Alone, Found, Order
from trainwire._errors import NetworkError, TrainingFailedError
from trainwire._supervisor.lifecycle.failures import Failure, Fault
from trainwire._supervisor.lifecycle.state import AttemptLayout, CheckpointStatus, Suspect


class Tick(Struct):
    storage: CheckpointStatus
    stuck: frozenset[int] = frozenset()


class Signalled(Struct):
    number: int
    unix_time: float


class Failed(Struct):
    fault: Fault | None  # None: a WorkerGroup is shut down


class Placed(Struct):
    layout: AttemptLayout


class Measured(Struct):
    error: NetworkError | None = None
    may_work: bool = True


class Checked(Struct):
    suspects: tuple[Suspect, ...] = ()
    text: str = ""
    is_unexplained: bool = False  # it failed even without the suspects


class RoomFound(Struct):
    is_enough: bool


class Reached(Struct):
    point: Literal[
        "started", "loaded", "connected", "keeps_state", "stepped", "advanced", "warned", "handling", "returned"
    ]
    rank: int = 0


class WorkerFound(Struct):
    host: int
    rank: int
    event: Found


class WorkerUnwatched(Struct):
    rank: int


class CommandExited(Struct):
    host: int
    code: int | None
    last_lines: tuple[str, ...] = ()


class FoundWorkerEnded(Struct):
    """Below a command that we have started, which has yet to say what follows from that."""

    failure: Failure


class HostIsAlone(Struct):
    host: int
    event: Alone


class WorkerEnded(Struct):
    failure: Failure


class WorkerTerminated(Struct):
    rank: int
    unix_time: float


class Counted(Struct):
    rank: int
    number: int
    question: AgreeOnPreemption


class Ending(Struct):
    """A scheduler is about to end the whole job."""

    cause: str
    deadline_ms: int | None
    signal: int = 0


class Looked(Struct):
    draining: Mapping[str, int]  # by node: its deadline in Unix milliseconds, or 0
    can_grow: bool
    unix_time: float
    ending: Ending | None = None


class HostQuiet(Struct):
    host: int
    seconds: float
    is_starting: bool
    is_disconnected: bool = False  # the connection to its agent has closed, which is told at once


class Pinged(Struct):
    host: int
    is_up: bool
    has_spare: bool


class HostBack(Struct):
    host: int


class HostLost(Struct):
    host: int
    text: str
    is_up: bool  # only its agent is gone


class HostCleared(Struct):
    """Its workers are gone, and all that they said has arrived."""

    host: int


class Stalled(Struct):
    """The workers stand still, so the network is in doubt."""

    is_urgent: bool = False  # their connections have broken


class LinksChecked(Struct):
    error: TrainingFailedError | None = None  # None: the links in use work
    other_network: str = ""  # the one that a restart would take


class Run(Struct):
    """Starts work in the background, whose outcome comes back as an event."""

    task: Literal[
        "place",
        "measure",
        "check_hosts",
        "start",
        "look",
        "look_for_room",
        "stand_by",
        "check_links",
        "clear_hosts",
        "exclude_new_hosts",
        "explain_crash",
        "judge_speed",
    ]


class Ping(Struct):
    host: int
    wants_spare: bool


class FindRoomWithout(Struct):
    nodes: frozenset[str]


class SetAside(Struct):
    suspects: tuple[Suspect, ...]
    workers: int = 0  # the job's size from now on, if that changes


class TakeBack(Struct):
    node: str


class ExpectRanks(Struct):
    """Another launcher has begun an attempt of this size."""

    size: int
    hosts: Sequence[int] = ()  # by rank, where that can be foreseen


class Locate(Struct):
    rank: int
    host: int


class BlameLinks(Struct):
    text: str


class Drop(Struct):
    host: int


class Tell(Struct):
    ranks: Sequence[int]
    order: Order


class WriteLog(Struct):
    """A `text` among the fields goes to the terminal too."""

    event: str
    fields: Mapping[str, Any]


class CallBack(Struct):
    worker_exceptions: Mapping[int, BaseException]


class End(Struct):
    fault: Fault | None


_OfHosts = Ping | FindRoomWithout | SetAside | TakeBack | Drop
Action = Run | _OfHosts | ExpectRanks | Locate | BlameLinks | Tell | WriteLog | CallBack | End
Actions = Iterator[Action]


def say(text: str) -> WriteLog:
    return WriteLog("notice", {"text": text})
