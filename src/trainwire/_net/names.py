"""Name look-ups with a deadline, which the system's resolver does not offer."""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import socket
import threading
import time
from collections.abc import Iterable, Iterator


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


class _ResolverState(ctypes.Structure):
    """The start of glibc's public `struct __res_state`."""

    _fields_ = (("retrans", ctypes.c_int), ("retry", ctypes.c_int))


@contextlib.contextmanager
def dns_switched_off() -> Iterator[bool]:
    """Makes this thread's DNS queries fail at once. Yields False where the C library is not glibc."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version") or libc["__res_init"]() != 0:
        yield False
        return
    get_state = libc["__res_state"]
    get_state.restype = ctypes.POINTER(_ResolverState)
    state = get_state().contents
    attempts, state.retry = state.retry, 0
    try:
        yield True
    finally:
        state.retry = attempts
