"""The log's events with their types, so that a damaged one is dropped here and nothing later need doubt it."""

from __future__ import annotations

import re
from typing import Annotated, Any, Union

import msgspec

from trainwire._run.storage.event_log import NON_FINITE_KEY, parse_line

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]

PARTS = {  # of a step
    "compute": "computing",
    "data": "waiting for data",
    "peers": "waiting for a slower rank",
    "network": "communicating",
    "checkpoint": "saving checkpoints",
    "collecting": "collecting garbage",
    "sleep": "asleep",
}


def _name_in_log(class_name: str) -> str:
    return re.sub(r"\B([A-Z])", r"_\1", class_name).lower()


class Event(msgspec.Struct, frozen=True, tag_field="event", tag=_name_in_log):
    time: Seconds


class LogHeader(Event, frozen=True, tag="log"):
    format: int


class RunStarted(Event, frozen=True):
    name: str
    workers: int
    engine: str = ""
    pid: int = 0
    host: str = ""
    score: str | None = None  # the metric by which checkpoints are ranked
    score_order: str = "max"


class Launched(Event, frozen=True, tag="launch"):
    command: tuple[str, ...] = ()
    commit: str = ""
    code: str = ""  # a digest


class RunEnded(Event, frozen=True):
    status: str
    error: str | None = None


class AttemptStarted(Event, frozen=True):
    attempt: int
    workers: int


class PhaseEntered(Event, frozen=True, tag="phase"):
    name: str


class NoticeGiven(Event, frozen=True, tag="notice"):
    text: str

    @property
    def is_warning(self) -> bool:
        return self.text.lower().startswith("warning")


class WorkerPlaced(Event, frozen=True):
    rank: int
    host: str
    addresses: tuple[str, ...] = ()
    device: str = ""


class WorkerStarted(Event, frozen=True):
    rank: int
    pid: int


class WorkerReturned(Event, frozen=True):
    rank: int


class WorkerRaised(Event, frozen=True):
    rank: int
    traceback: str = ""


class WorkerExited(Event, frozen=True):
    rank: int
    code: int
    out_of_memory: bool = False


class OutputLine(Event, frozen=True, tag="output"):
    rank: int | None
    host: str
    text: str


class MetricsReported(Event, frozen=True, tag="report"):
    rank: int
    report: Count
    metrics: dict[str, Any]


class CheckpointStored(Event, frozen=True, tag="checkpoint"):
    name: str
    metrics: dict[str, Any] = {}
    bytes: Count | None = None


class CheckpointValidated(Event, frozen=True):
    name: str
    metrics: dict[str, Any] = {}


class CheckpointRemoved(Event, frozen=True):
    name: str
    reason: str = ""


class FailureNoted(Event, frozen=True, tag="failure"):
    kind: str
    summary: str
    rank: int | None = None
    host: str | None = None
    detail: str | None = None


class Resized(Event, frozen=True):
    workers: int
    text: str = ""


class Recovered(Event, frozen=True):
    seconds: Seconds


class ProgressResumed(Event, frozen=True, tag="resumed"):
    source: str = ""
    step: int | None = None
    steps_lost: int | None = None
    seconds_lost: Seconds | None = None
    text: str = ""


class Stuck(Event, frozen=True):
    text: str
    cause: str = ""
    ranks: tuple[int, ...] = ()
    place: str | None = None
    certain: bool = False
    seconds: Seconds = 0.0  # without progress, so far


class Wrong(Event, frozen=True):
    text: str
    kind: str = ""
    cause: str = ""
    step: int | None = None
    ranks: tuple[int, ...] = ()

    @property
    def headline(self) -> str:
        return self.text.partition("\n")[0]


class Unstuck(Event, frozen=True):
    text: str = ""


class Slow(Event, frozen=True):
    text: str


class StepSplit(msgspec.Struct, frozen=True, kw_only=True):
    compute: Amount = 0.0
    data: Amount = 0.0
    peers: Amount = 0.0
    network: Amount = 0.0
    checkpoint: Amount = 0.0
    collecting: Amount = 0.0
    sleep: Amount = 0.0

    @property
    def shares(self) -> dict[str, float]:
        return {part: getattr(self, part) for part in PARTS}


class RankSplit(StepSplit, frozen=True):
    rank: int
    host: str = ""


class Steps(Event, frozen=True):
    split: StepSplit
    step_s: Seconds | None = None
    ranks: tuple[RankSplit, ...] = ()
    text: str = ""
    cause: str = "fine"
    one_host_speed: Amount | None = None


class Stall(Event, frozen=True):
    text: str


class Straggler(Event, frozen=True):
    text: str


class Stacks(Event, frozen=True):
    text: str
    ranks: list[dict[str, Any]] = []


class HostUsage(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of one host, or with no name, of all."""

    cpus_busy: Amount
    cpus: Amount
    memory: Count
    memory_limit: Count
    host: str = ""
    interface: str = ""
    sent: Amount = 0.0  # bytes a second
    received: Amount = 0.0
    gpus: Count = 0
    gpus_busy: Amount | None = None
    gpu_memory: Count = 0
    gpu_memory_limit: Count = 0

    @property
    def cpu_share(self) -> float:
        return self.cpus_busy / self.cpus if self.cpus else 0.0

    @property
    def memory_share(self) -> float:
        return self.memory / self.memory_limit if self.memory_limit else 0.0

    @property
    def gpu_memory_share(self) -> float:
        return self.gpu_memory / self.gpu_memory_limit if self.gpu_memory_limit else 0.0


class UsageMeasured(Event, frozen=True, tag="usage"):
    count: Count
    all: HostUsage
    hosts: tuple[HostUsage, ...]


_KNOWN = {kind.__struct_config__.tag: kind for kind in Event.__subclasses__()}
_decode = msgspec.json.Decoder(Union[tuple(_KNOWN.values())], strict=False).decode  # noqa: UP007


def parse(record: dict[str, Any]) -> Event | None:
    """None for an event that this version does not know. Raises ValueError for a damaged one."""
    kind = _KNOWN.get(record["event"])
    return msgspec.convert(record, kind, strict=False) if kind else None


def decode(line: bytes) -> Event | None:
    """Like `parse`, for a line of the log."""
    try:
        event: Event = _decode(line)  # several times faster, for all but unusual lines
        if type(event) is OutputLine or NON_FINITE_KEY not in line:
            return event
    except (ValueError, RecursionError):
        pass
    if record := parse_line(line):
        return parse(record)
    if not line.isspace():
        raise ValueError("the line is no event")
    return None
