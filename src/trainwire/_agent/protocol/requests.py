"""What the supervisor asks of an agent, and what an agent sends back. Paths are bytes, since they need not be text."""

from __future__ import annotations

from dataclasses import dataclass

import msgspec
from msgspec import Raw, Struct

from trainwire._agent.protocol.events import JobCheckpoint, Order
from trainwire._agent.protocol.project import ProjectManifest
from trainwire._net import messages
from trainwire._net.report import PortRange
from trainwire._run.storage.files import Piece

PIECES_PER_CALL = 8


class _AgentMessage(Struct, tag=True, array_like=True):
    pass


class Probe(_AgentMessage):
    request: messages.Request


class FindProject(_AgentMessage):
    """Answered with whether the host has no need of a snapshot: it sees the marker, or has been sent one."""

    root: bytes
    marker: str  # empty where the folder itself will not do


class OpenWorkspace(_AgentMessage):
    """Answered with the files that the host needs."""

    manifest: ProjectManifest


class FillWorkspace(_AgentMessage):
    """Once those have been sent. Answered with the layout."""

    root: bytes


class ListResults(_AgentMessage):
    workspace: str
    is_for_removal: bool = False  # then all that would be lost: what never travels too, and nothing of the host's own


class DigestResults(_AgentMessage):
    workspace: str
    files: list[tuple[bytes, int]]  # each with its size as it was listed, since a log grows


class ReadResults(_AgentMessage):
    workspace: str
    ranges: list[tuple[bytes, int, int]]  # each a file, an offset and a size


class RemoveWorkspace(_AgentMessage):
    workspace: str


class MeasureCache(_AgentMessage):
    pass


class EmptyCache(_AgentMessage):
    """Of the files that are kept so that they need not be sent again."""


OfResults = ListResults | DigestResults | ReadResults | RemoveWorkspace | MeasureCache | EmptyCache


class DescribeCheckpoint(_AgentMessage):
    """One that the job's library has written. Here and below, the path may be the driver's or the host's."""

    path: bytes


class CheckpointFiles(Struct, frozen=True):
    path: bytes  # as the driver would have it
    here: bytes
    is_file: bool
    files: dict[bytes, tuple[int, int]]  # the size of each, and when it was changed


class MeasureRoom(_AgentMessage):
    folder: bytes


class SendFolder(_AgentMessage):
    """To the host that has made this offer. Like the next two, it is asked again until the answer is true."""

    folder: bytes
    ip: str
    port: int
    secret: bytes


class PlaceCheckpoint(_AgentMessage):
    token: bytes
    path: bytes
    is_file: bool
    sources: list[tuple[bytes, list[bytes]]]  # folders, and the files to take from each


class WithdrawCheckpoint(_AgentMessage):
    token: bytes
    path: bytes
    keeps_files: bool  # under another name


OfJobCheckpoint = DescribeCheckpoint | MeasureRoom | SendFolder | PlaceCheckpoint | WithdrawCheckpoint


class Sources(Struct, frozen=True):
    """Where the driver imports the user's own modules from."""

    root: bytes
    search_path: list[bytes]  # the driver's other entries in sys.path that are not its installation's


class Prepare(_AgentMessage):
    """Has the framework imported. Answered with whether the host sees the run, and where it takes checkpoints."""

    gpus: list[str] | None  # None: workers see all of the host's
    threads: int  # 0: the job decides
    has_port_range: bool
    staging: bytes
    # MODULE or MODULE:FUNCTION, and its arguments. That function, by default `preload`, says whether it may still fork.
    preload: str = ""
    variables: dict[str, str] = {}
    cwd: bytes = b""
    sources: Sources | None = None
    reads_stdin: bool = False


class OpenStore(_AgentMessage):
    """Binds the store's port now, so that no other program can take it, and only on the chosen address."""

    ip: str
    within: PortRange | None


class ReservePorts(_AgentMessage):
    count: int
    within: PortRange | None


class OpenTunnels(_AgentMessage):
    """Answered with whether the host can have any. They last until the workers are ended."""

    own_ip: str
    peers: list[Peer]


class ForwardPorts(_AgentMessage):
    ports: dict[str, int]  # by the peer's address


class ExamineTunnels(_AgentMessage):
    pass


class OpenTransfer(_AgentMessage):
    ip: str
    within: PortRange | None
    folder: bytes
    sends: bool


class WritePieces(_AgentMessage):
    folder: bytes
    pieces: list[Piece]


class ReadPieces(_AgentMessage):
    reader: str
    folder: bytes


class RemoveFolder(_AgentMessage):
    folder: bytes


@dataclass(frozen=True)
class WorkerPlace:
    """A worker's numbers, devices and addresses."""

    attempt: int
    max_restarts: int
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    node_count: int
    workers_by_host: tuple[int, ...]
    gpus: tuple[int, ...]  # indices into the host's CUDA_VISIBLE_DEVICES
    shares_gpu: bool  # true for all ranks if any two share one
    pin: messages.Pin
    store_ip: str
    store_port: int
    store_is_first: bool  # whether rank 0 holds the store
    servers: tuple[str, ...]  # TensorFlow's, by rank
    connect_error: str  # see `inherited_variables`
    may_restart: bool  # after a fault, so state is worth keeping in memory
    resumes_trainers: bool  # those of Transformers and Lightning, with no code


class StartWorkers(_AgentMessage):
    places: list[WorkerPlace]
    resume_from: bytes = b""
    staging: bytes = b""  # empty where this host does not see the run directory
    run_name: bytes = b""
    run_path: bytes = b""
    run_id: str = ""
    state_key: bytes = b""
    job: bytes = b""  # an opaque payload, as are its `JobInputs`
    inputs: bytes = b""
    is_command: bool = False  # the job starts its workers itself
    job_checkpoint: JobCheckpoint | None = None  # the newest, which every host has by now


class Conclude(_AgentMessage):
    """What a command's process takes from its meeting with the others."""

    outcome: bytes


class Examine(_AgentMessage):
    ranks: list[int]


class EndWorkers(_AgentMessage):
    """Its reply follows the last of their events, and leaves the host ready for another attempt."""

    holds_state: bool = False  # they are told `HoldState` first


class StartDetached(_AgentMessage):
    """Starts `trainwire run` with these words. It is ended with the agent, unless `LeaveDetached` comes first."""

    words: list[str]
    name: str
    storage: str
    cwd: str  # unless the host has been sent a snapshot
    variables: dict[str, str]


class FindRun(_AgentMessage):
    """Answered with the place of that run directory on the host, and the size of its log."""

    name: str
    storage: str


class ReplaceRun(_AgentMessage):
    """Moves a run directory that has been sent into its place. One that was there is kept beside it."""

    sent: bytes
    place: bytes


class CheckDetached(_AgentMessage):
    pass


class LeaveDetached(_AgentMessage):
    pass


class DetachedNews(Struct):
    text: str  # what it has said since it was last asked
    exit_code: int | None
    folder: str  # its run directory, once it has one
    is_training: bool
    is_in_remote_storage: bool


Request = (
    Probe
    | FindProject
    | OpenWorkspace
    | FillWorkspace
    | OfResults
    | OfJobCheckpoint
    | Prepare
    | OpenStore
    | ReservePorts
    | OpenTunnels
    | ForwardPorts
    | ExamineTunnels
    | OpenTransfer
    | WritePieces
    | ReadPieces
    | RemoveFolder
    | StartWorkers
    | Conclude
    | Examine
    | EndWorkers
    | StartDetached
    | FindRun
    | ReplaceRun
    | CheckDetached
    | LeaveDetached
)


class AgentCall(_AgentMessage):
    number: int
    request: Request


class Orders(_AgentMessage):
    by_rank: list[tuple[int, Order]]


class Reply(_AgentMessage):
    number: int
    value: Raw
    error: str = ""


class Events(_AgentMessage):
    by_rank: Raw  # a list of ranks with their events; rank None is the fork server


ToAgent = AgentCall | Orders
FromAgent = Reply | Events


# What the supervisor and an agent tell each other about tunnels.


class Peer(Struct, frozen=True):
    ip: str  # on loopback
    name: str  # what it calls itself
    destinations: list[list[str]]  # arguments of ssh that may lead to it, in the order in which to try them


class Forwarded(Struct, frozen=True):
    port: int  # where the tunnel begins, or 0
    error: str = ""  # a line for each destination


class TunnelState(Struct, frozen=True):
    death: str  # why a login has ended since the last look, if one has
    complaint: str  # what the present ssh has last said


# The two lines of JSON that come before the agent protocol, where an agent is a command.


class HostFacts(msgspec.Struct, frozen=True):
    """From the agent."""

    name: str
    cpus: float
    memory: int
    gpus: list[str]
    python: str
    search_path: list[str]  # the folders that hold trainwire and its libraries
    versions: dict[str, str]  # of Python and the frameworks
    reached_at: tuple[str, int] | None  # the address and port of the login, as the host sees them
    machine: str = ""  # the same for all logins that reach one host
    variables: dict[str, str | None] = {}  # see `own_variables`


class AgentSettings(msgspec.Struct, frozen=True):
    """From the driver, which sends them here so that they appear on no command line."""

    secret: bytes
    variables: dict[str, str]
    silence_limit_s: float  # an agent that hears nothing for so long ends its workers
    offered: dict[str, str] = {}  # variables that the host takes unless it has its own
