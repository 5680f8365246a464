"""What one process believes about the job that it belongs to."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from trainwire._net.explain.words import listing, ranks
from trainwire._net.report import NO_SETTINGS, Finding, Fix, Settings, endpoint

SECRET_VARIABLE = "TRAINWIRE_SECRET"
ANY_RANK = -1

Notify = Callable[[str], None]


@dataclass(frozen=True)
class Seat:
    """A member with a listed address. It listens there, so either side can find the other."""

    label: str
    host: str
    port: int
    how_to_start: str


@dataclass(frozen=True)
class Terms:
    size: int
    rank: int  # ANY_RANK: the leader hands one out
    leader_hosts: tuple[str, ...]  # names or addresses, any of which may lead to rank 0
    port: int
    timeout_s: float = 60.0
    note: bytes = b""  # for the leader's caller to read
    given: Settings = NO_SETTINGS  # by this process's flags or config
    job: str = ""  # the launcher's id for the job, where it has one
    enough: int = 0  # an elastic job starts with this many, after a last call
    seats: tuple[Seat, ...] = ()
    how_to_start: str = "Run the same command on every host, each with its own rank."
    suspicion: str = ""  # what looks wrong here, to be said if the others do not turn up
    may_check: bool = False  # whether the leader may use this host's devices for the check
    secret: bytes = field(default_factory=lambda: os.environb.get(SECRET_VARIABLE.encode(), b""), repr=False)

    @property
    def place(self) -> str:
        return endpoint(self.leader_hosts[0], self.port)

    @property
    def is_elastic(self) -> bool:
        return 0 < self.enough < self.size

    def label(self, *members: int) -> str:
        return listing([self.seats[rank].label for rank in members]) if self.seats else ranks(members)

    def advice(self, missing: Sequence[int]) -> list[str]:
        steps = [self.seats[rank].how_to_start for rank in missing[:3]] if self.seats else [self.how_to_start]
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
