"""What the leader, on host 0, and a member, on any other, say to each other around the agent protocol."""

from __future__ import annotations

import hashlib
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from trainwire._agent.protocol.events import MAX_RANKS
from trainwire._agent.protocol.requests import HostFacts
from trainwire._hosts.launchers.job import ANY_RANK
from trainwire._net.report import Backend, Finding

MAX_WORKERS_ON_HOST = 4096
_PIECE_BYTES = 1 << 18  # so that the other host is heard from all through a long packet
Count = Annotated[int, Meta(ge=0, le=MAX_RANKS)]


class _Tagged(Struct, tag=True, frozen=True):
    pass


class RunId(Struct, frozen=True):
    """Members remind a leader that comes back of it. Its name is a digest, so that they cannot choose a folder."""

    began_at: Annotated[int, Meta(ge=0, le=1 << 35)]
    token: bytes

    @classmethod
    def new(cls) -> RunId:
        return cls(int(time.time()), secrets.token_bytes(16))

    @property
    def name(self) -> str:
        date = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(self.began_at))
        return f"run-{date}-{hashlib.sha256(self.token).hexdigest()[:8]}"


class Hello(_Tagged, frozen=True, kw_only=True):
    """A caller's first message."""

    size: Count
    rank: Annotated[int, Meta(ge=ANY_RANK, le=MAX_RANKS)]
    job: str
    name: str  # the host's
    process: str  # the same for each call of one member
    command: str = ""  # a digest; empty where hosts may run different commands
    sees_leader_as: str = ""
    ticket: str = ""  # that of the agent which it runs
    run: RunId | None = None


class RunHello(Hello, frozen=True, kw_only=True):
    """From `trainwire run`, or a trainer."""

    facts: HostFacts
    slots: Annotated[int, Meta(ge=0, le=MAX_WORKERS_ON_HOST)]  # 0: as many workers as suit the host
    has_job: bool
    code: dict[int, int] = {}  # checksums of its own copy's files, by those of their names


class CommandHello(Hello, frozen=True, kw_only=True):
    """From `trainwire exec`, `connect()` or the doctor, of which a host may run several."""

    machine: str  # equal for the processes of one host
    devices: str  # equal for those of a host's processes that share their GPUs
    purpose: str  # "train", or a style of the doctor's
    backend: Backend | None
    tasks: tuple[tuple[str, str, int], ...]  # as its TF_CONFIG lists them
    has_range: bool
    runs_collectives: bool


AnyHello = RunHello | CommandHello


class Welcome(_Tagged, frozen=True):
    """Under another ticket than its own, the member ends its agent and starts a new one."""

    rank: Count
    ticket: str
    probe_secret: bytes


class Waiting(_Tagged, frozen=True):
    text: str


class Begun(_Tagged, frozen=True):
    run: RunId


class Data(_Tagged, frozen=True):
    """Bytes of the agent protocol. With none, it is a heartbeat."""

    packet: bytes

    @classmethod
    def pieces(cls, data: bytes) -> Iterator[Data]:
        return (cls(data[start : start + _PIECE_BYTES]) for start in range(0, len(data), _PIECE_BYTES))


class Leaving(_Tagged, frozen=True):
    """The member takes no more workers."""


class Goodbye(_Tagged, frozen=True):
    outcome: Literal["finished", "failed", "invalid", "interrupted", "preempted", "refused", "taken"]
    text: str = ""
    finding: Finding | None = None  # why the hosts could not meet


FromMember = Data | Leaving
FromLeader = Waiting | Begun | Data | Goodbye
