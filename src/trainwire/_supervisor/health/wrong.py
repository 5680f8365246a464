"""Says once of each finding that the job learns the wrong thing, and ends the job if the user has asked for that."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator

from trainwire._agent.protocol.observations import Observation
from trainwire._boot._trainwire_training.watch import on_wrong
from trainwire._diagnosis.wrong import RankComparison, WrongVerdict
from trainwire._errors import WorkerGroupError
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire._supervisor.lifecycle.messages import Failed

_MOST_FINDINGS = 50


class WrongWatch:
    def __init__(self, size: int, note: Callable[..., None], told: set[tuple[str, ...]], is_only_watched: bool) -> None:
        """`told` outlives an attempt."""
        self._comparison = RankComparison(size)
        self._note = note
        self._told = told
        self._is_only_watched = is_only_watched

    def hear(self, rank: int, observation: Observation, now: float) -> Iterator[Failed]:
        return self._tell(self._comparison.hear(rank, observation, now))

    def tick(self, now: float, is_over: bool) -> Iterator[Failed]:
        return self._tell(self._comparison.tick(now, is_over))

    def _tell(self, verdicts: Iterable[WrongVerdict]) -> Iterator[Failed]:
        for verdict in verdicts:
            # Replicas that are apart stay so, whatever a later look makes of the cause.
            key = (
                (verdict.kind,) if verdict.kind == "replicas-differ" else (verdict.kind, verdict.cause, verdict.subject)
            )
            if key in self._told or len(self._told) >= _MOST_FINDINGS or on_wrong(os.environ) == "ignore":
                continue
            self._told.add(key)
            self._note("wrong", **(fields := verdict.fields()))
            if on_wrong(os.environ) == "fail":
                error = WorkerGroupError(f"{fields['text'].splitlines()[0]} The job is ended (--on-wrong fail).")
                # A restart would be as wrong. The user's own launcher is ended as after a hang.
                yield Failed(Fault("hang" if self._is_only_watched else "fatal", error))
