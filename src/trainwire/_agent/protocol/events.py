"""What the driver hears from workers, and what it tells them.

The user's own objects travel as opaque payloads, which a link without a secret does not carry.
"""

from __future__ import annotations

import pickle
import typing
from typing import Any, Literal

import msgspec

from trainwire._agent.protocol.observations import Observation
from trainwire._agent.protocol.records import Frame as Frame
from trainwire._agent.protocol.records import Records
from trainwire._errors import PreemptionInfo

MAX_RANKS = 100_000
NEEDS_SECRET = "needs TRAINWIRE_SECRET on every host"
Stream = Literal["stdout", "stderr"]
Source = Literal["start", "memory", "snapshot", "checkpoint", "script"]  # script: by the job's own code


class _WorkerMessage(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Loaded(_WorkerMessage, frozen=True):
    """The user's code is imported, and the worker is about to connect to its peers."""

    pid: int
    listener: int  # the id of the thread that may be signalled for a stack


class Connected(_WorkerMessage, frozen=True):
    pass


class Wrote(_WorkerMessage, frozen=True):
    """The job is changing a file that the run's snapshot holds, so a change there is no edit of the user's."""

    path: bytes


class Reported(_WorkerMessage, frozen=True, gc=False):
    index: int
    time: float
    metrics: dict[str, Any]
    has_checkpoint: bool = False  # a `Share` follows
    checkpoint_name: str | None = None
    collectives: int | None = None
    site: tuple[str, int] = ("", 0)
    after_notice: bool = False  # the user's code had learnt of a pre-emption, or of Ctrl-C
    validation: str = ""  # the checkpoint's task, as JSON
    is_automatic: bool = False  # it only carries a checkpoint of `Progress`


class Logged(_WorkerMessage, frozen=True):
    """What the job's library has given its own loggers."""

    time: float
    metrics: dict[str, Any]


class Annotated(_WorkerMessage, frozen=True):
    text: str


class Sharding(msgspec.Struct, frozen=True):
    """Of a model that is sharded over all ranks. The sizes are in bytes."""

    stack: Literal["fsdp2", "accelerate", "transformers", "deepspeed"]
    state_bytes: int  # this rank's weights and gradients; under DeepSpeed, only its weights
    optimizer_bytes: int
    memory_used: int
    capacity: int  # of its GPU, or else of its host
    gradient_bytes: int = 0  # of the whole model, as they are sent
    reductions: int = 1  # in a step


class TimeUse(msgspec.Struct, frozen=True):
    """How a worker's main thread spent the time since its last heartbeat."""

    seconds: float
    steps: int = 0  # of an optimizer
    awake: dict[str, int] = {}  # samples, by activity
    asleep: dict[str, int] = {}
    lines: dict[str, int] = {}  # samples, by activity and the user's line
    running_s: float = 0.0
    queued_s: float = 0.0  # ready to run, with no CPU free
    cpu_s: float = 0.0  # of all its threads and child processes
    busy_threads: int = 1
    cpus: str = "0"  # those that it may use, as a mask in hexadecimal
    machine: str = ""  # equal for hosts that share a kernel
    on_gpu: bool = False
    ddp_setting: str | None = None  # a flag that has DDP send fewer bytes, or nothing; None without DDP
    collecting_s: float = 0.0  # in Python's garbage collector
    all_reduces: int = 0  # backward passes in which DDP has averaged gradients
    sharding: Sharding | None = None
    gpu_s: dict[str, float] = {}  # by CUDA events: forward (under DDP), backward, update, other and idle


class Heartbeat(_WorkerMessage, frozen=True):
    """Where the worker's main thread is. It comes once a second from any worker that can run Python."""

    frames: tuple[Frame, ...] = ()  # innermost last
    collectives: int | None = None  # how many it has begun; None where the framework does not say
    waits_in: str = ""  # the call in which it waits for peers
    still_s: float = 0.0  # how long it has not moved
    blocked_s: float = 0.0  # how long nothing but one of the job's own workers could have woken it
    bytes_stored: int = 0
    time_use: TimeUse | None = None
    times_warned: int | None = None  # by get_preemption_info(), at the place that first was; None if it never asks
    loader_frames: tuple[Frame, ...] = ()  # of a DataLoader's process for which it has long waited


def heartbeat_from(fields: dict[str, Any]) -> Heartbeat:
    """From the sampler's plain data. Raises ValueError if that has another form."""
    in_order = [fields.get(name, default) for name, default in _HEARTBEAT_DEFAULTS.items()]
    return msgspec.convert(["Heartbeat", *in_order], Heartbeat)


_HEARTBEAT_DEFAULTS = msgspec.structs.asdict(Heartbeat())


class Recorded(_WorkerMessage, frozen=True):
    records: Records


def recorded_from(fields: dict[str, Any]) -> Recorded:
    """From the recorder's plain data. Raises ValueError if that has another form."""
    return Recorded(msgspec.convert(fields, Records))


class Observed(_WorkerMessage, frozen=True):
    observation: Observation


def observed_from(fields: dict[str, Any]) -> Observed:
    """From the plain data of the checks. Raises ValueError if that has another form."""
    return Observed(msgspec.convert(fields, Observation))


class KeepsState(_WorkerMessage, frozen=True):
    """The job uses `Progress`, so it is told `HoldState` before a restart."""


class Resumed(_WorkerMessage, frozen=True):
    """`Progress` begins the first step of this attempt."""

    step: int
    source: Source
    steps_lost: int | None
    seconds_lost: float | None  # since that step first began
    snapshot_every: int  # 0 if it takes none


class Advanced(_WorkerMessage, frozen=True):
    """`Progress` has got past the step at which it resumed."""


class Said(_WorkerMessage, frozen=True):
    """For the user, as a line of trainwire's own."""

    text: str


class Stepped(_WorkerMessage, frozen=True):
    """How far a worker's optimizers have got. It comes after the first step, and then with heartbeats."""

    made: int  # by this process
    first: int | None  # the number of the first, if an optimizer's state tells
    weights: int  # a checksum of a few, after the first


class JobCheckpoint(msgspec.Struct, frozen=True, array_like=True):
    """One that the job's library writes by itself."""

    path: bytes
    serial: int  # of its training, as are the stage and the step
    stage: int
    step: int
    time: float
    is_resumable: bool  # it has more than the weights


class Saving(_WorkerMessage, frozen=True):
    """From each rank, before and after its part of such a checkpoint."""

    checkpoint: JobCheckpoint
    is_done: bool
    best: tuple[bytes, ...] = ()  # those that the job may load again at its end


class Holding(_WorkerMessage, frozen=True):
    """It has been told `HoldState`."""

    is_done: bool  # with the last


class TookNotice(_WorkerMessage, frozen=True):
    """The user's code has learnt of a pre-emption or of Ctrl-C, so it may be saving, and may end early."""

    by_handler: bool  # or else from get_preemption_info()


class Terminated(_WorkerMessage, frozen=True):
    """It got SIGTERM, and has put off dying or has a handler of its own."""


class Returned(_WorkerMessage, frozen=True):
    value: bytes | None


class GpuHoldings(msgspec.Struct, frozen=True):
    """What a worker had on its GPU when that ran out of memory, in bytes."""

    weights: int
    gradients: int
    trained: int  # those of the weights that get gradients
    optimizer: int
    optimizer_to_come: int  # at its first step
    is_sharded: bool
    step: int | None  # of the whole run, if that is known


class Raised(_WorkerMessage, frozen=True):
    summary: str
    traceback: str
    exception: bytes | None
    blames_peer: bool
    out_of_memory: bool = False  # the kernel had just killed some process on its host for memory
    in_loader: str = ""  # what has happened to a process of its DataLoader, if that is the cause
    holdings: GpuHoldings | None = None


class Output(_WorkerMessage, frozen=True):
    stream: Stream
    text: str
    transient: bool  # a state of a progress bar, which the next one replaces
    raw: bytes = b""  # the line as it was written, if that is not UTF-8


class Exited(_WorkerMessage, frozen=True):
    code: int  # negative: the signal that killed it
    out_of_memory: bool


class Usage(_WorkerMessage, frozen=True):
    """From a host, and no rank. Rates and shares are means since its last."""

    cpus_busy: float
    cpus: float
    memory: int  # bytes
    memory_limit: int
    traffic: dict[str, tuple[float, float]] = {}  # by interface that is in use: bytes sent and received a second
    gpus: int = 0
    gpus_busy: float | None = None  # the share of time in which a kernel ran, as the mean over the GPUs
    gpu_memory: int = 0  # of the fullest GPU
    gpu_memory_limit: int = 0
    throttled: tuple[str, ...] = ()  # the GPUs that their driver slows down, each with its reason


class Found(_WorkerMessage, frozen=True):
    """A process below the user's own launcher says that it is this rank."""

    pid: int
    size: typing.Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
    has_group: bool  # if not, it may only start the real workers


class Unwatched(_WorkerMessage, frozen=True):
    """Such a worker lives, and no longer tells of itself."""


class Alone(_WorkerMessage, frozen=True):
    """From a host: a process below the command is in a world that no other host is in."""

    cause: Literal["launcher", "group", "no-group", "no-rank", "accelerate"]
    is_worker: bool  # it was taken for a rank of all hosts' world
    is_lasting: bool  # it has trained so for too long to be preparing something


class CommandEnded(_WorkerMessage, frozen=True):
    """From a host: the user's own launcher has ended there, and all its workers."""

    code: int | None  # None where Linux does not say


class Share(_WorkerMessage, frozen=True):
    """A rank's files for a checkpoint: in the run directory already, or else in `folder`, to be fetched."""

    report: int
    manifest: dict[str, tuple[int, int]] | None = None
    folder: bytes = b""
    stock: tuple[int, int] = (0, 0)
    storage_error: str = ""
    in_place: str = ""  # the name of the checkpoint, if the user's code has stored it


GATHER = "connect"


class Value(_WorkerMessage, frozen=True):
    """Plain data as MessagePack, or else any object as a payload."""

    plain: bytes = b""
    payload: bytes = b""


class Meet(_WorkerMessage, frozen=True):
    """Answered once all ranks have asked: with rank 0's data or, if the call is GATHER, with a list of everyone's."""

    call: str
    data: Value = Value()


class ListCheckpoints(_WorkerMessage, frozen=True):
    reports: int  # answered once this many are dealt with
    series: str = ""  # asks for the latest intact one of those that `Progress` wrote


class Fetch(_WorkerMessage, frozen=True):
    name: str


class NextBatches(_WorkerMessage, frozen=True):
    """Of this rank's share of a dataset."""

    dataset: str
    pass_number: int  # a higher one starts again
    method: Literal["iter_batches", "iter_rows"]
    options: bytes  # pickled


class AgreeOnPreemption(_WorkerMessage, frozen=True):
    calls: int  # of get_preemption_info(), so far


class NextCall(_WorkerMessage, frozen=True):
    """From a worker of a WorkerGroup."""

    last: Returned | Raised | None


class ReadLine(_WorkerMessage, frozen=True):
    """From a debugger. Answered with what the user types, which is empty at the end of input, or None if nobody can."""

    text: str  # what it has said since it last asked, down to its prompt


Question = Share | Meet | ListCheckpoints | Fetch | NextBatches | AgreeOnPreemption | NextCall | ReadLine


class Asked(_WorkerMessage, frozen=True):
    number: int
    question: Question


class ListedCheckpoint(msgspec.Struct, frozen=True, array_like=True):
    name: str
    path: bytes
    metrics: dict[str, Any]
    status: str  # the name of a `ReportedCheckpointStatus`


class Listed(_WorkerMessage, frozen=True):
    is_local: bool  # or else in remote storage
    checkpoints: list[ListedCheckpoint]
    is_for_resuming: bool = False


class Fetched(_WorkerMessage, frozen=True):
    folder: bytes


class PackedBatches(_WorkerMessage, frozen=True):
    payloads: list[bytes]


class Agreed(_WorkerMessage, frozen=True):
    threshold: int  # the call of get_preemption_info() after which all ranks see the notice
    info: PreemptionInfo


class Typed(_WorkerMessage, frozen=True):
    line: str


class Refusal(_WorkerMessage, frozen=True):
    """An error for the worker to raise."""

    text: str
    is_os_error: bool = False
    payload: bytes = b""

    @classmethod
    def of(cls, error: BaseException) -> Refusal:
        text = (str(error) or repr(error)).encode(errors="replace").decode()
        return cls(text, isinstance(error, OSError), pickle.dumps(error))

    def error(self) -> BaseException:
        if self.payload:
            loaded: BaseException = pickle.loads(self.payload)
            return loaded
        return OSError(self.text) if self.is_os_error else RuntimeError(self.text)


Answered = Value | Listed | Fetched | PackedBatches | Agreed | Typed | Refusal | None


class Answer(_WorkerMessage, frozen=True):
    number: int
    value: Answered


class Preempting(_WorkerMessage, frozen=True):
    signals: tuple[int, ...] = ()  # the worker is passed the first for which it has a handler of its own


class HostSignalled(_WorkerMessage, frozen=True):
    """From a joined host's own command, which has got SIGTERM or a signal that is handled like it."""

    number: int


class Interrupt(_WorkerMessage, frozen=True):
    """The user has pressed Ctrl-C."""


class Terminate(_WorkerMessage, frozen=True):
    """Another rank of a script has failed. This one gets SIGTERM, as under torchrun."""


class Kill(_WorkerMessage, frozen=True):
    """For the agent of a job that is only watched, once that has passed the user's limit on hangs."""


class HoldState(_WorkerMessage, frozen=True):
    """The attempt is ending, so what the next one needs goes into the host's memory."""

    is_last: bool = False  # the worker is killed as soon as it is done


class Release(_WorkerMessage, frozen=True):
    """A worker that has finished may exit."""


class PauseOutput(_WorkerMessage, frozen=True):
    """For the rank's agent. While the driver's reader is behind, the worker waits in `print`, as in a pipeline."""

    is_paused: bool


_OfProgress = KeepsState | Resumed | Advanced | Said | Holding | Stepped | Saving
Message = (
    _OfProgress
    | Loaded
    | Connected
    | Wrote
    | Reported
    | Logged
    | Annotated
    | Heartbeat
    | Recorded
    | Observed
    | Terminated
    | TookNotice
    | Asked
    | Returned
    | Raised
)
Event = Message | Output | Exited | Usage | Found | Unwatched | Alone | CommandEnded
Order = Answer | Preempting | HostSignalled | Interrupt | Terminate | Kill | HoldState | Release | PauseOutput
Heard = list[tuple[int | None, Event]]  # by rank; None is the fork server, or the host
