"""The two lines of JSON that come before the agent protocol, where an agent is a command."""

from __future__ import annotations

import msgspec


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
