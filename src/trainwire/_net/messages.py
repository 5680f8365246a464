"""What a survey asks of each host, and what the hosts answer."""

from __future__ import annotations

from trainwire._net.report import (
    Backend,
    Checkup,
    DeviceResult,
    Firewall,
    Host,
    Link,
    NetworkSettings,
    PortRange,
    Record,
    parse_ip,
)

_MAX_GPUS = 128
_PIN_VARIABLES = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY", "grpc_proxy"}


class Confinement(Record, frozen=True):
    """Where a host that has a range of ports listens, and how it reaches its peers."""

    ips: tuple[str, ...]
    ports: PortRange
    detours: tuple[tuple[str, int, int, str], ...] = ()  # a peer's own address, its ports, and what to dial instead
    has_lookalikes: bool = False  # some of the job's hosts hold the same address

    def __post_init__(self) -> None:
        for ip in (*self.ips, *(ip for detour in self.detours for ip in (detour[0], detour[3]))):
            parse_ip(ip)


class Pin(Record, frozen=True):
    ips: tuple[str, ...]  # one for each of Gloo's meshes
    variables: dict[str, str]
    confinement: Confinement | None = None
    tunnelled: tuple[str, ...] = ()  # the peers' addresses, if they are reached through tunnels
    expects_fabric: bool = False  # NCCL should take something faster than TCP sockets

    def __post_init__(self) -> None:
        # It may come from a rendezvous that has no secret, and it goes into a command's environment.
        if foreign := self.variables.keys() - _PIN_VARIABLES or self.variables.get("grpc_proxy"):
            raise ValueError(f"a pin may not set {foreign}")
        for ip in (*self.ips, *self.tunnelled):
            parse_ip(ip)

    @property
    def ports(self) -> PortRange | None:
        return self.confinement.ports if self.confinement else None


class Message(Record, frozen=True, tag=True):
    pass


class Describe(Message, frozen=True):
    variables: dict[str, str]  # apply where the host's own environment lacks them
    given: NetworkSettings  # from flags or a config; they win over any variable


class Described(Message, frozen=True):
    host: Host


class Listen(Message, frozen=True):
    index: int
    ips: tuple[str, ...]
    ports: tuple[int, ...]  # wishes: a port in use gives way to one nearby
    # Set beside a job, which may bind its ports at any moment. The probe then keeps off these, and off reserved ones.
    spared: tuple[int, ...] | None = None


class Listening(Message, frozen=True):
    ips: tuple[str, ...]
    ports: tuple[int, ...]


class Dial(Record, frozen=True):
    target: int
    ip: str
    ports: tuple[int, ...]
    known_ports: tuple[int, ...] = ()  # only knocked on, to tell a port filter from a dead path
    via: str = ""  # an outside address to dial in place of `ip`

    @property
    def dialled(self) -> str:
        return self.via or self.ip


class DialAll(Message, frozen=True):
    dials: tuple[Dial, ...]
    patient: bool


class TimeLink(Message, frozen=True):
    link: Link


class MeasuredSpeeds(Message, frozen=True):
    links: tuple[Link, ...]


class ReadFirewall(Message, frozen=True):
    pass


class FirewallRead(Message, frozen=True):
    firewall: Firewall


class CheckUp(Message, frozen=True):
    peer_names: tuple[str, ...]
    pin: Pin | None = None  # under which to ask NCCL for its address


class CheckedUp(Message, frozen=True):
    checkup: Checkup


class FindPorts(Message, frozen=True):
    count: int
    within: PortRange


class FoundPorts(Message, frozen=True):
    ports: tuple[int, ...]


class StopListening(Message, frozen=True):
    """It ends a check too."""


class StartCheck(Message, frozen=True):
    backend: Backend
    gpus: tuple[int, ...]  # indices into the visible ones; without any, NCCL takes all, and Gloo the CPU
    pin: Pin

    def __post_init__(self) -> None:
        if len(self.gpus) > _MAX_GPUS:  # each gets a process, and the request may come from a host with no secret
            raise ValueError(f"the check takes at most {_MAX_GPUS} GPUs on a host")


class JoinGroup(Message, frozen=True):
    round: int
    store_ip: str
    store_port: int
    first_rank: int  # of this host's devices
    size: int

    def __post_init__(self) -> None:
        parse_ip(self.store_ip)


class PollCheck(Message, frozen=True):
    pass


class LeaveGroup(Message, frozen=True):
    pass


class RankProgress(Record, frozen=True):
    device: DeviceResult | None = None  # set once its matrix product is right
    bytes: int = 0
    seconds: float = 0.0
    network: str = ""  # as NCCL names it
    error: str = ""
    is_wrong: bool = False
    blames_peer: bool = False

    @property
    def is_done(self) -> bool:
        return bool(self.bytes or self.error)


class CheckProgress(Message, frozen=True):
    devices: int = 0
    port: int = 0  # where this host would serve the next group's store; 0 while it imports PyTorch
    round: int = 0
    ranks: tuple[RankProgress, ...] = ()
    error: str = ""
    lacks_torch: bool = False


CheckRequest = StartCheck | JoinGroup | PollCheck | LeaveGroup
Request = Describe | Listen | DialAll | TimeLink | ReadFirewall | CheckUp | FindPorts | StopListening | CheckRequest
Reply = Described | Listening | MeasuredSpeeds | FirewallRead | CheckedUp | FoundPorts | CheckProgress
