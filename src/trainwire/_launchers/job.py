"""A job as its launcher describes it, and this process's place in it once the hosts have met."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trainwire._launchers.terms import Terms
from trainwire._net.pin import Pin
from trainwire._net.report import Record, parse_ip
from trainwire._net.settings import own_settings

DEFAULT_PORT = 29500
MAX_MEMBERS = 100_000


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
    terms: Terms
    variables: Callable[[Placing], dict[str, str]]
    command: Callable[[Placing], list[str]] | None = None  # None: the command stays as it is
    is_tensorflow: bool = False
    alone: bool = False  # nobody waits for this process, so it meets nobody
    local_rank: int | None = None  # by the launcher, where it says
    notice: str = ""  # a doubt about the description, to be said before the rendezvous


class UnmeasurableError(ValueError):
    """The command can train, but its processes cannot be made to meet. The text says why, and what would help."""


def whole_number(text: object, origin: str, low: int = 0, high: int = MAX_MEMBERS) -> int:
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


def numbered_terms(size: int, rank: int, host: str, port: int, **more: object) -> Terms:
    suspicion = f"{host} means this very host. If rank 0 runs on another, give its address instead."
    return Terms(size, rank, (host,), port, suspicion=suspicion if means_this_host(host) else "", **more)  # type: ignore[arg-type]
