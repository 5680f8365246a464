"""What the supervisor asks of an agent, and what an agent sends back. Paths are bytes, since they need not be text."""

from __future__ import annotations

from msgspec import Raw, Struct

from trainwire._net import messages
from trainwire._net.report import PortRange
from trainwire._protocol.events import Order
from trainwire._protocol.project import ProjectManifest
from trainwire._protocol.tunnels import Peer
from trainwire._storage.files import Piece

PIECES_PER_CALL = 8


class _Tagged(Struct, tag=True, array_like=True):
    pass


class Probe(_Tagged):
    request: messages.Request


class FindProject(_Tagged):
    """Answered with whether the host has no need of a snapshot: it sees the marker, or has been sent one."""

    root: bytes
    marker: str


class OpenWorkspace(_Tagged):
    """Answered with the files that the host needs."""

    manifest: ProjectManifest


class FillWorkspace(_Tagged):
    """Once those have been sent. Answered with the layout."""

    root: bytes


class Prepare(_Tagged):
    spec: bytes  # a pickled HostSpec


class OpenStore(_Tagged):
    """Binds the store's port now, so that no other program can take it, and only on the chosen address."""

    ip: str
    within: PortRange | None


class ReservePorts(_Tagged):
    count: int
    within: PortRange | None


class OpenTunnels(_Tagged):
    """Answered with whether the host can have any. They last until the workers are ended."""

    own_ip: str
    peers: list[Peer]


class ForwardPorts(_Tagged):
    ports: dict[str, int]  # by the peer's address


class ExamineTunnels(_Tagged):
    pass


class OpenTransfer(_Tagged):
    ip: str
    within: PortRange | None
    folder: bytes
    sends: bool


class WritePieces(_Tagged):
    folder: bytes
    pieces: list[Piece]


class ReadPieces(_Tagged):
    reader: str
    folder: bytes


class RemoveFolder(_Tagged):
    folder: bytes


class StartWorkers(_Tagged):
    job: bytes  # pickled, as are the WorkerSpecs
    specs: list[bytes]


class Examine(_Tagged):
    ranks: list[int]


class EndWorkers(_Tagged):
    """Its reply follows the last of their events, and leaves the host ready for another attempt."""

    holds_state: bool = False  # they are told `HoldState` first


class StartDetached(_Tagged):
    """Starts `trainwire run` with these words. It is ended with the agent, unless `LeaveDetached` comes first."""

    words: list[str]
    name: str
    storage: str
    cwd: str  # unless the host has been sent a snapshot
    variables: dict[str, str]


class CheckDetached(_Tagged):
    pass


class LeaveDetached(_Tagged):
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
    | Examine
    | EndWorkers
    | StartDetached
    | CheckDetached
    | LeaveDetached
)


class Call(_Tagged):
    number: int
    request: Request


class Orders(_Tagged):
    by_rank: list[tuple[int, Order]]


class Reply(_Tagged):
    number: int
    value: Raw
    error: str = ""


class Events(_Tagged):
    by_rank: Raw  # a list of ranks with their events; rank None is the fork server


ToAgent = Call | Orders
FromAgent = Reply | Events
