"""Name look-ups with a deadline, which the system's resolver does not offer."""

from __future__ import annotations

import ipaddress
import socket
import threading
import time
from collections.abc import Iterable

LOOKUP_S = 3.0


def resolve(name: str, seconds: float) -> tuple[str, ...] | None:
    try:
        return (str(ipaddress.ip_address(name)),)
    except ValueError:
        return resolve_all([name], seconds)[name]


def resolve_all(names: Iterable[str], seconds: float) -> dict[str, tuple[str, ...] | None]:
    """Each name's addresses: empty if it is unknown, None if no answer came in time."""
    answers: dict[str, tuple[str, ...] | None] = dict.fromkeys(names)

    def look_up(name: str) -> None:
        try:
            entries = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            entries = []
        answers[name] = tuple(dict.fromkeys(str(entry[4][0]).partition("%")[0] for entry in entries))

    # Daemon threads, because a stalled look-up cannot be cancelled and must not delay exit.
    threads = [threading.Thread(target=look_up, args=(name,), daemon=True) for name in answers]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return dict(answers)
