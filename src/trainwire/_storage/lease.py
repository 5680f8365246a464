"""Keeps two live runs out of one directory in remote storage, which has no locks."""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
from collections.abc import Callable

from trainwire._storage import remote
from trainwire._storage.paths import Place

TAKEN = "another live run is using it"
_RENEW_S = 3.0
_EXPIRY_S = 4 * _RENEW_S
_RACE_S = 0.3


class Lease:
    """A file that its holder keeps rewriting. Others watch whether it changes, so no two clocks are compared."""

    def __init__(self, place: Place, holder: str, notify: Callable[[str], None]) -> None:
        """`holder` names a local lock that the caller holds, so an earlier lease in that name is dead."""
        self._place = place
        self._holder = holder.encode()
        self._ended = threading.Event()
        seen = remote.read_bytes(place)
        if seen and not seen.startswith(self._holder):
            notify(f"waiting up to {_EXPIRY_S:g} s to see whether the run that holds {place} is alive")
            deadline = time.monotonic() + _EXPIRY_S
            while time.monotonic() < deadline and (now := remote.read_bytes(place)):
                if now != seen:
                    raise ValueError(TAKEN)
                time.sleep(0.5)
        self._renew()
        time.sleep(_RACE_S)  # of two that came at once, the later write wins
        if not self.is_held():
            raise ValueError(TAKEN)
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewer.start()

    def is_held(self) -> bool:
        return (remote.read_bytes(self._place) or self._holder).startswith(self._holder)

    def close(self) -> None:
        self._ended.set()
        self._renewer.join(_EXPIRY_S)
        with contextlib.suppress(OSError):
            if self.is_held():
                self._place.filesystem.delete_file(self._place.path)

    def _renew(self) -> None:
        remote.write_bytes(self._place, self._holder + b" " + secrets.token_hex(8).encode())

    def _keep_renewing(self) -> None:
        while not self._ended.wait(_RENEW_S):
            with contextlib.suppress(OSError):  # the next checkpoint will say if the storage is gone
                if self.is_held():
                    self._renew()
