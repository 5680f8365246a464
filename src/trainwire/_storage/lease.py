"""Keeps two live runs out of one directory that has no locks, as in remote storage."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable

from trainwire._storage import remote
from trainwire._storage.paths import Place

LOCK_FILE = ".lock"
OWNER_FILE = ".owner"
TAKEN = "another live run is using it"
_RENEW_S = 3.0
_EXPIRY_S = 4 * _RENEW_S
_RACE_S = 0.3


class Lease:
    """The holder keeps rewriting the lock file. Others watch whether it changes, so no two clocks are compared.

    Who may write is in the owner file, which a run writes once and never removes. So a driver that wakes from a pause
    learns that it was replaced even if the other run has ended, and a late renewal wins nothing back.
    """

    def __init__(self, directory: Place, holder: str, notify: Callable[[str], None]) -> None:
        """`holder` names a local lock that the caller holds, so an earlier lease in that name is dead."""
        self._lock_file = directory / LOCK_FILE
        self._owner_file = directory / OWNER_FILE
        self._holder = holder.encode()
        self._token = secrets.token_hex(16).encode()
        self._is_lost = False
        self._checked_at = 0.0
        self._ended = threading.Event()
        self._await_expiry(notify)
        self._renew()
        remote.write_bytes(self._owner_file, self._token)
        time.sleep(_RACE_S)  # of two that came at once, the later write wins
        if remote.read_bytes(self._owner_file) != self._token:
            raise ValueError(TAKEN)
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewer.start()

    def check(self, max_age_s: float = 0.0) -> None:
        """Raises LeaseLostError, from then on, once another run has taken over. Call it right before each write."""
        if not self._is_lost and (now := time.monotonic()) >= self._checked_at + max_age_s:
            if remote.read_bytes(self._owner_file) not in (self._token, None):  # no run removes the file
                self._is_lost = True
            self._checked_at = now
        if self._is_lost:
            raise remote.LeaseLostError("another run has taken the directory")

    def close(self) -> None:
        self._ended.set()
        self._renewer.join(_EXPIRY_S)
        with contextlib.suppress(OSError):
            self.check()
            remote.remove_file(self._lock_file)

    def _await_expiry(self, notify: Callable[[str], None]) -> None:
        seen = remote.read_bytes(self._lock_file)
        if seen == b"":  # made only to be locked, or else in the middle of a renewal
            time.sleep(_RACE_S)
            seen = remote.read_bytes(self._lock_file)
        if not seen or seen.startswith(self._holder):
            return
        notify(f"waiting up to {_EXPIRY_S:g} s to see whether the run that holds {self._lock_file} is alive")
        deadline = time.monotonic() + _EXPIRY_S
        while time.monotonic() < deadline and (now := remote.read_bytes(self._lock_file)) is not None:
            if now != seen:
                raise ValueError(TAKEN)
            time.sleep(0.5)

    def _renew(self) -> None:
        remote.write_bytes(self._lock_file, self._holder + b" " + secrets.token_hex(8).encode())

    def _keep_renewing(self) -> None:
        while not self._is_lost and not self._ended.wait(_RENEW_S):
            with contextlib.suppress(OSError):  # the next checkpoint will say if the storage or the lease is gone
                self.check()
                self._renew()
