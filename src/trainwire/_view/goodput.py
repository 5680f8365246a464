"""The share of a run's wall time that went to steps that counted."""

from __future__ import annotations

from trainwire._view import events

_KEPT_SPANS = 200


class Goodput:
    """Exact where `Progress` says when each attempt's steps began, and what was lost. Otherwise an upper bound."""

    def __init__(self) -> None:
        self.is_exact = False
        self.stalled_at: float | None = None  # a stall counts only if the job goes on after it, as after an evaluation
        self._spans: list[tuple[float, float]] = []  # that are over
        self._older_s = 0.0  # of spans that are no longer listed
        self._since: float | None = None
        self._checkpoint_at: float | None = None
        self._has_progress = False

    def seconds(self, now: float) -> float:
        running = 0.0 if self._since is None else self._end(self._since, now) - self._since
        return self._older_s + sum(end - start for start, end in self._spans) + running

    def checkpoint(self, now: float) -> None:
        self._checkpoint_at = now

    def train(self, now: float) -> None:
        """Without `Progress`, all the time in the user's code counts, but for what a restart is known to repeat."""
        if not self._has_progress:
            self.stop(now)
            if self._checkpoint_at is not None:
                self._discard_from(self._checkpoint_at)
            self._since = now

    def resume(self, event: events.Resumed, now: float) -> None:
        self.stop(now)
        if not self._has_progress or (event.source == "start" and event.seconds_lost is None):
            self._has_progress = self.is_exact = True
            self._spans, self._older_s = [], 0.0
        elif event.seconds_lost is not None:
            self._discard_from(now - event.seconds_lost)
        else:
            self.is_exact = False
        self._since = now

    def stop(self, now: float) -> None:
        if self._since is not None:
            self._spans.append((self._since, self._end(self._since, now)))
        self._since = self.stalled_at = None
        if len(self._spans) > _KEPT_SPANS:
            start, end = self._spans.pop(0)
            self._older_s += end - start

    def _end(self, start: float, now: float) -> float:
        return now if self.stalled_at is None else max(start, self.stalled_at)

    def _discard_from(self, then: float) -> None:
        self._spans = [(start, min(end, then)) for start, end in self._spans if start < then]
