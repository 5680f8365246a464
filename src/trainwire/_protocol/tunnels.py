"""What the supervisor and an agent tell each other about tunnels."""

from __future__ import annotations

from msgspec import Struct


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
