"""How long a run waits for room."""

from __future__ import annotations

import time

from trainwire._background import Notify
from trainwire._config.flags import spell
from trainwire._errors import ControllerError
from trainwire._placement.model import Cluster

DEFAULT_TIMEOUT_S = 600.0
# Nothing says whether more hosts will be started by hand. So watch this long, and longer once one has joined.
_WATCH_S = 2.0
_AFTER_JOIN_S = 60.0
_FIRST_NOTICE_S = 1.0
_NOTICE_EVERY_S = 30.0


class PlacementWait:
    """Decides whether more waiting can help, and says what for."""

    def __init__(self, timeout_s: float | None, has_run: bool, notify: Notify) -> None:
        self._started = time.monotonic()
        self._timeout_s = timeout_s or DEFAULT_TIMEOUT_S
        self._is_patient = timeout_s is not None or has_run  # a lost host may come back
        self._notify = notify
        self._hopeful_until = _WATCH_S
        self._notice_at = _FIRST_NOTICE_S
        self._seen: set[str] = set()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def go_on(self, cluster: Cluster, could_fit: bool, shortfall: str) -> None:
        waited, present = self.seconds, {node.id for node in cluster.nodes}
        if self._seen and present - self._seen:
            self._hopeful_until = waited + _AFTER_JOIN_S
        self._seen |= present
        is_open_ended = could_fit or cluster.has_autoscaler or self._is_patient
        limit = spell("placement_timeout_s")
        if waited >= self._timeout_s:
            raise ControllerError(f"Still no room after {self._timeout_s:g} s ({limit}). {shortfall}")
        if not is_open_ended and waited >= self._hopeful_until:
            advice = f"If hosts are still joining, set {limit} to wait for them."
            raise ControllerError(f"Cannot place the workers. {shortfall} {advice}")
        if waited >= self._notice_at and (is_open_ended or self._hopeful_until > _WATCH_S):
            self._notice_at = waited + _NOTICE_EVERY_S
            what = "room" if could_fit else "the autoscaler" if cluster.has_autoscaler else "more hosts"
            left = (self._timeout_s if is_open_ended else self._hopeful_until) - waited
            self._notify(f"waiting up to {left:.0f} s for {what} ({limit}). {shortfall}")
