"""What a survey observed. Saved reports are these structures as JSON: add fields only with defaults."""

from __future__ import annotations

import enum
import functools
import ipaddress
from typing import Literal

import msgspec

FORMAT = 1

Backend = Literal["gloo", "nccl", "grpc", "tcp", "tcp4"]  # grpc: TensorFlow; tcp: XGBoost; tcp4, IPv4 only: LightGBM
TAKES_ADDRESSES = ("grpc", "tcp", "tcp4")  # these are told numeric addresses, and choose no interface
IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address
IPNetwork = ipaddress.IPv4Network | ipaddress.IPv6Network
PortRange = tuple[int, int]  # both ends included


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """Base of the frozen data that hosts exchange and reports store."""


@functools.lru_cache(maxsize=65536)
def parse_ip(text: str) -> IPAddress:
    return ipaddress.ip_address(text)


@functools.lru_cache(maxsize=65536)
def _subnet(ip: str, prefix: int) -> IPNetwork:
    return ipaddress.ip_network(f"{ip}/{prefix}", strict=False)


def family_of(ip: str) -> int:
    return 6 if ":" in ip else 4


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Address(Record, frozen=True):
    ip: str
    prefix: int
    interface: str
    mtu: int
    advertised_mbit: int = 0
    secondary: bool = False  # not the first of its family on the interface

    def __post_init__(self) -> None:
        _subnet(self.ip, self.prefix)  # so that decoding refuses a malformed address

    @property
    def family(self) -> int:
        return family_of(self.ip)

    @property
    def subnet(self) -> IPNetwork:
        return _subnet(self.ip, self.prefix)

    @property
    def is_loopback(self) -> bool:
        return parse_ip(self.ip).is_loopback

    @property
    def is_public(self) -> bool:
        return parse_ip(self.ip).is_global


class NetworkSettings(Record, frozen=True):
    """The user's own word on which interfaces and ports to use."""

    use: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()
    gloo_ifname: str = ""
    nccl_ifname: str = ""
    nccl_family: str = ""
    nccl_file: str = ""  # the nccl.conf that gave either NCCL value
    ports: PortRange | None = None
    outside: tuple[str, ...] = ()  # addresses that may lead to this host through NAT
    fabric_interfaces: tuple[str, ...] = ()  # those that a plug-in of NCCL's keeps for the GPUs' own traffic
    names_plugin: bool = False


NO_SETTINGS = NetworkSettings()


class RdmaPort(Record, frozen=True):
    device: str
    port: str
    state: str
    link_layer: str
    rate: str
    physical_state: str = ""
    ip: str = ""  # for RoCE
    interface: str = ""
    lacks_device_file: bool = False
    is_ruled_out: bool = False  # by the user's settings for NCCL

    @property
    def name(self) -> str:
        return f"{self.device}:{self.port}"


class Host(Record, frozen=True):
    name: str
    addresses: tuple[Address, ...]
    network_stack: str = ""  # equal on hosts that may share one loopback
    settings: NetworkSettings = NO_SETTINGS
    port_range: PortRange = (32768, 60999)  # where a listener on port 0 lands: the user's range, or the kernel's
    rdma: tuple[RdmaPort, ...] = ()
    has_gpu: bool = False
    known_as: str = ""  # the address at which the launcher knows this host
    also_known_as: tuple[str, ...] = ()  # where hosts dialled it at different addresses
    known_ports: tuple[int, ...] = ()  # ports that the launcher uses, so likely open
    job_ports: tuple[int, ...] = ()  # where the job will listen, if it does not take random ports
    lacks_library: bool = False  # it has a range of ports, but not the library that applies one
    locked_bytes: int | None = None  # the limit on locked memory, where there is one and the host has RDMA

    @property
    def active_rdma(self) -> list[RdmaPort]:
        return [port for port in self.rdma if port.state == "ACTIVE" and not port.is_ruled_out]

    @property
    def usable_rdma(self) -> list[RdmaPort]:
        return [port for port in self.active_rdma if not port.lacks_device_file]

    @property
    def has_fabric(self) -> bool:
        """Whether NCCL should find something faster than TCP sockets here."""
        return bool(self.active_rdma or self.settings.fabric_interfaces)

    def address(self, ip: str) -> Address | None:
        return next((address for address in self.addresses if address.ip == ip), None)


class Outcome(enum.Enum):
    OK = "ok"
    ABANDONED = "abandoned"  # silent so far, and not waited for
    DROPPED = "dropped"
    REFUSED = "refused"
    NO_ROUTE = "no-route"
    OWN_ADDRESS = "own-address"  # the caller holds that address too, so it was not dialled
    WRONG_HOST = "wrong-host"
    LARGE_PACKETS_LOST = "large-packets-lost"


class Link(Record, frozen=True):
    """One host dialling one address of another. As in Gloo and NCCL, the kernel picks the source."""

    source: int
    target: int
    ip: str
    port: int
    outcome: Outcome
    source_ip: str = ""
    interface: str = ""  # on the source
    routed: bool = False  # the target lies outside the source's subnet
    rtt_ms: float | None = None
    mbit: float | None = None  # the slower of the two directions
    seen_as: str = ""  # the source address that the target saw, if it was another
    answered_by: int | None = None  # the job's host that answered in the target's place
    open_port: int | None = None  # a port that passed although `port` did not
    via: str = ""  # the outside address that was dialled in place of `ip`

    def __post_init__(self) -> None:
        for ip in filter(None, (self.ip, self.source_ip, self.seen_as, self.via)):
            parse_ip(ip)

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.OK

    @property
    def reaches_neighbour(self) -> bool:
        """Whether the failure looks like a filter or a switch between hosts that share a network, and not like NAT."""
        filtered = not self.routed and self.outcome in (Outcome.DROPPED, Outcome.REFUSED)
        return not self.via and (filtered or self.outcome is Outcome.LARGE_PACKETS_LOST)


class Chain(Record, frozen=True):
    family: str
    table: str
    name: str
    hook: str


class Firewall(Record, frozen=True):
    manager: Literal["", "ufw", "firewalld"] = ""
    chains: tuple[Chain, ...] | None = None  # None: this user may not list them


class NcclAnswer(Record, frozen=True):
    """Where the installed library listens, under the variables that a worker would get."""

    version: str = ""
    ip: str = ""
    port: int = 0
    error: str = ""


class Checkup(Record, frozen=True):
    """What only the doctor and the check ask of a host."""

    versions: dict[str, str]
    open_files: int
    shm_bytes: int | None
    proxy_variables: tuple[str, ...]  # names only: a value may hold a password
    resolved: dict[str, tuple[str, ...] | None]  # None: the look-up did not return
    nccl: NcclAnswer | None = None
    missing_libraries: tuple[str, ...] = ()  # that NCCL needs on this host's fabric
    gateway_interfaces: tuple[str, ...] | None = None  # those with a route through a router; None: not known


class Fix(Record, frozen=True):
    text: str
    hosts: tuple[int, ...] = ()  # where to run it; empty when `text` is advice, not a command


class Finding(Record, frozen=True):
    code: str
    headline: str
    cause: str  # inferred
    fixes: tuple[Fix, ...]
    hosts: tuple[int, ...] = ()
    tried: tuple[str, ...] = ()  # observed


class Tunnels(Record, frozen=True):
    """Each host listens on a loopback address of its own, which its peers reach through their logins to it."""

    ips: tuple[str, ...]  # by host
    links: tuple[Link, ...]

    def __post_init__(self) -> None:
        if not all(parse_ip(ip).is_loopback for ip in self.ips):
            raise ValueError("a tunnel must end on loopback")


class DeviceResult(Record, frozen=True):
    name: str
    gflops: float  # of its matrix product


class GroupResult(Record, frozen=True):
    """An all-reduce among all devices of some hosts."""

    hosts: tuple[int, ...]
    ranks: int
    round: int = 0
    bytes: int = 0
    seconds: float = 0.0
    networks: tuple[str, ...] = ()  # by host, as NCCL names them
    error: str = ""
    is_wrong: bool = False

    @property
    def bus_gbytes(self) -> float:
        """In GB/s, as nccl-tests defines it: the speed of each rank's link, whatever the number of ranks."""
        if self.error or self.seconds <= 0 or self.ranks < 1:
            return 0.0
        return self.bytes / self.seconds * 2 * (self.ranks - 1) / self.ranks / 1e9


class BadHost(Record, frozen=True):
    host: int
    kind: Literal["failed", "wrong", "slow"]
    error: str = ""
    bus_gbytes: float = 0.0
    usual_gbytes: float = 0.0


class Collectives(Record, frozen=True):
    """The results of the check."""

    devices: dict[int, tuple[DeviceResult, ...]] = {}  # by host
    together: tuple[GroupResult, ...] = ()  # all hosts at first, and in the end those that are sound
    pairs: tuple[GroupResult, ...] = ()
    bad: tuple[BadHost, ...] = ()
    seconds: float = 0.0
    skipped: str = ""  # why it could not be made


class Report(Record, frozen=True):
    backend: Backend
    hosts: tuple[Host, ...]
    links: tuple[Link, ...] = ()
    firewalls: dict[int, Firewall] = {}
    checkups: tuple[Checkup, ...] = ()
    seconds: float = 0.0
    aborted: Finding | None = None  # why the hosts could not be measured at all
    nccl_failure: Finding | None = None  # why NCCL could not train, where the backend was only guessed
    tunnels: Tunnels | None = None  # they work, and the job takes them in place of `links`
    tunnel_failure: Finding | None = None  # why tunnels cannot be had, where the user allowed them
    tunnel_setting: str = ""  # how this user would allow tunnels, where they might help
    collectives: Collectives | None = None
