"""What a rendezvous leaves to the watcher, so that watching needs no port and no handshake of its own."""

from __future__ import annotations

import socket
from dataclasses import dataclass, field

from trainwire._net.explain.verdict import NetworkVerdict
from trainwire._net.probe.prober import Prober
from trainwire._net.timing import TimedLink


@dataclass
class KeptOpen:
    sockets: list[socket.socket] = field(default_factory=list)  # rank 0's to each other host, or a member's to rank 0
    prober: Prober | None = None  # it listens no more, but knows the secret and this host's range of ports
    watcher: str = ""  # the name of this host's socket for its workers
    place: tuple[int, int] = (0, 1)  # this process's rank, and how many there are
    # On rank 0 alone:
    verdict: NetworkVerdict | None = None
    link: TimedLink | None = None
