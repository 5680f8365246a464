"""Hosts that each start the same command, as one of them knows it."""

from __future__ import annotations

from dataclasses import dataclass, field

DETACHED_VARIABLE = "TRAINWIRE_DETACHED"  # set by --detach, where no platform starts a command again


@dataclass(frozen=True)
class HostGroup:
    source: str  # who says so, as in: SkyPilot
    size: int = 1
    rank: int | None = 0  # None: the host that has the address leads, and numbers the others
    address: str = "localhost"  # of host 0
    port: int = 0
    enough: int = 0  # an elastic run starts with this many hosts
    workers: str = ""  # on this host: a number, "gpu", "cpu" or "auto", as in torchrun's --nproc-per-node
    job: str = ""  # the platform's id, which all hosts have in common
    names_run: bool = False  # no other job has that id, and it outlasts a restart of all hosts
    is_asked_for: bool = True  # by the user; otherwise hosts that run different commands are refused
    merges_output: bool = False  # the platform shows all hosts' output as one
    may_return: bool = True  # a command that has died may be started again
    secret: bytes = field(default=b"", repr=False)
