"""A job as its launcher describes it, and this process's place in it once the hosts have met."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from trainwire._agent.protocol.events import MAX_RANKS
from trainwire._hosts.launchers.ancestry import Ancestor
from trainwire._net.explain.words import listing, ranks
from trainwire._net.pin import Pin
from trainwire._net.report import Finding, Fix, Record, endpoint, parse_ip
from trainwire._net.settings import own_settings

DEFAULT_PORT = 29500
SECRET_VARIABLE = "TRAINWIRE_SECRET"
ANY_RANK = -1


class Placing(Record, frozen=True):
    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int
    pin: Pin
    store_ip: str
    ips: tuple[str, ...]  # by rank
    ports: tuple[int, ...]  # by rank: where a TensorFlow server would listen

    def __post_init__(self) -> None:
        for ip in filter(None, (self.store_ip, *self.ips)):
            parse_ip(ip)  # so that decoding refuses other text, which would reach a command line

    def rank_variables(self) -> dict[str, str]:
        numbers = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_size,
            "NODE_RANK": self.node_rank,
            "GROUP_RANK": self.node_rank,
        }
        return {name: str(number) for name, number in numbers.items()}


@dataclass(frozen=True)
class LaunchedJob:
    source: str  # as in: torchrun's arguments
    rendezvous: Rendezvous
    variables: Callable[[Placing], dict[str, str]]
    command: Callable[[Placing], list[str]] | None = None  # None: the command stays as it is
    is_tensorflow: bool = False
    alone: bool = False  # nobody waits for this process, so it meets nobody
    local_rank: int | None = None  # by the launcher, where it says
    notice: str = ""  # a doubt about the description, to be said before the rendezvous


class UnmeasurableError(ValueError):
    """The command can train, but its processes cannot be made to meet. The text says why, and what would help."""


def whole_number(text: object, origin: str, low: int = 0, high: int = MAX_RANKS) -> int:
    digits = str(int(text)) if isinstance(text, float) and text.is_integer() else str(text).strip()
    if not re.fullmatch(r"[0-9]{1,9}", digits) or not low <= int(digits) <= high:
        raise ValueError(f"{origin} is {text!r}, not a whole number from {low} to {high}.")
    return int(digits)


def port_number(text: object, origin: str) -> int:
    return whole_number(text, origin, 1, 65535)


def default_port(environ: Mapping[str, str], usual: int = DEFAULT_PORT, turn: int = 0) -> int:
    """The port of a job that names none. Where there is a range, only that is known to be open."""
    if not (ports := own_settings(environ).ports):
        return usual
    return ports[0] + turn % (ports[1] - ports[0] + 1)


def check_rank(rank: int, size: int, rank_origin: str, size_origin: str) -> None:
    if rank >= size:
        raise ValueError(
            f"{rank_origin} is {rank}, but {size_origin} is {size}: ranks start at 0, so the last is {size - 1}."
        )


def split_address(text: str, origin: str, default_port: int | None = None) -> tuple[str, int]:
    """HOST, HOST:PORT or [IPV6]:PORT, with or without a scheme."""
    bare = re.sub(r"^\w+://|\s", "", text.strip()).rstrip("/")
    if default_port is not None and is_ip(bare):
        return bare, default_port
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::(\w+))?", bare)
    if not match:
        hint = " Write an IPv6 address in brackets, as [fd00::1]:12345." if bare.count(":") > 1 else ""
        raise ValueError(f"{origin}: {text!r} is not HOST:PORT.{hint}")
    host = match[1] or match[2]
    if match[3] is not None:
        return host, port_number(match[3], f"{origin}: the port of {text!r}")
    if default_port is None:
        raise ValueError(f"{origin}: {text!r} has no port. Write it as {bare}:12345.")
    return host, default_port


def is_ip(host: str) -> bool:
    try:
        parse_ip(host)
    except ValueError:
        return False
    return True


def short_name(host: str) -> str:
    return host.lower() if is_ip(host) else host.lower().partition(".")[0]


def means_this_host(host: str) -> bool:
    """Whether the spelling leads every host to itself."""
    return host.lower() == "localhost" or (
        is_ip(host) and (parse_ip(host).is_loopback or parse_ip(host).is_unspecified)
    )


def numbered_rendezvous(size: int, rank: int, host: str, port: int, **more: object) -> Rendezvous:
    suspicion = f"{host} means this very host. If rank 0 runs on another, give its address instead."
    return Rendezvous(size, rank, (host,), port, suspicion=suspicion if means_this_host(host) else "", **more)  # type: ignore[arg-type]


@dataclass(frozen=True)
class ListedTask:
    """A member with a listed address. It listens there, so either side can find the other."""

    label: str
    host: str
    port: int
    how_to_start: str


@dataclass(frozen=True)
class Rendezvous:
    """Where this process meets the others of its job, and what it believes about them."""

    size: int
    rank: int  # ANY_RANK: the leader hands one out
    leader_hosts: tuple[str, ...]  # names or addresses, any of which may lead to rank 0
    port: int
    timeout_s: float = 60.0
    timeout_setting: str = ""  # as this user would write it
    job: str = ""  # the launcher's id for the job, where it has one
    enough: int = 0  # an elastic job starts with this many, after a last call
    tasks: tuple[ListedTask, ...] = ()
    how_to_start: str = "Run the same command on every host, each with its own rank."
    suspicion: str = ""  # what looks wrong here, to be said if the others do not turn up
    noun: str = "rank"  # what a member is called
    keeps_port: bool = False  # otherwise the job takes it once all have come, and no connection can be replaced
    may_return: bool = False  # a member that has ended may be started again
    secret: bytes = field(default_factory=lambda: os.environb.get(SECRET_VARIABLE.encode(), b""), repr=False)

    @property
    def place(self) -> str:
        return endpoint(self.leader_hosts[0], self.port)

    @property
    def is_elastic(self) -> bool:
        return 0 < self.enough < self.size

    def label(self, *members: int) -> str:
        if self.tasks:
            return listing([self.tasks[rank].label for rank in members])
        return ranks(members).replace("rank", self.noun)

    def late(self, *members: int) -> str:
        setting = f" ({self.timeout_setting})" if self.timeout_setting else ""
        return f"{self.label(*members)} did not show up within {self.timeout_s:g} s{setting}"

    def advice(self, missing: Sequence[int]) -> list[str]:
        steps = [self.tasks[rank].how_to_start for rank in missing[:3]] if self.tasks else [self.how_to_start]
        return [self.suspicion, *steps] if self.suspicion else steps


class RendezvousError(Exception):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.headline)
        self.finding = finding


class AlreadyRunningError(Exception):
    """The launcher of an elastic job holds the port, and admits latecomers itself."""


class LeaderIsHereError(Exception):
    """A member's call for the leader arrived at this host."""


def failure(code: str, headline: str, cause: str, *fixes: str, tried: tuple[str, ...] = ()) -> RendezvousError:
    return RendezvousError(Finding(code, headline, cause, tuple(map(Fix, fixes)), tried=tried))


# Launchers that start one copy of the command for each rank, and tell it its place through variables.


@dataclass(frozen=True)
class Surroundings:
    environ: Mapping[str, str]
    ancestors: Sequence[Ancestor]
    once_per_host: bool = False  # the command is itself a launcher, such as torchrun

    def nearest(self, names: Sequence[str]) -> Ancestor:
        """An empty stand-in where none has such a name."""
        return next((ancestor for ancestor in self.ancestors if ancestor.name in names), Ancestor("", None))


@dataclass(frozen=True)
class LaunchedTask:
    source: str
    size: int
    rank: int
    hosts: Sequence[str]  # where rank 0 may be, likeliest first
    job_id: str
    advice: str
    local_rank_variable: str = ""


@dataclass(frozen=True)
class TaskLauncher:
    name: str
    variables: tuple[str, ...]  # all are set in its tasks
    daemons: tuple[str, ...]  # the names of the processes that start its tasks
    size_variable: str  # empty where it does not say how many tasks it has started
    read: Callable[[Surroundings], LaunchedTask | None]  # None: the variables are only those of a batch script


def size_and_rank(environ: Mapping[str, str], size_name: str, rank_name: str) -> tuple[int, int]:
    size, rank = whole_number(environ.get(size_name, ""), size_name, 1), whole_number(environ[rank_name], rank_name)
    check_rank(rank, size, rank_name, size_name)
    return size, rank
