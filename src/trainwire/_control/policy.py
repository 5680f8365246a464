"""What ends an attempt, and whether another follows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from trainwire._config import FailureConfig
from trainwire._errors import TrainingFailedError

Kind = Literal["raised", "killed", "host-lost", "network", "hang", "preempted", "resize"]

_LONGEST_DELAY_S = 30.0


class Fault(TrainingFailedError):
    """One that a restart may mend. `error` is what the user gets if there is none."""

    def __init__(
        self, kind: Kind, error: TrainingFailedError, rank: int | None = None, host: str | None = None, node: str = ""
    ) -> None:
        super().__init__(str(error))
        self.kind = kind
        self.error = error
        self.rank = rank
        self.host = host
        self.node = node  # set where the host itself is lost


@dataclass(frozen=True)
class Tally:
    failures: int = 0
    preemptions: int = 0
    fruitless: int = 0  # attempts in a row that ended before a new checkpoint

    @property
    def delay_s(self) -> float:
        """The first restart is immediate. A fault that keeps coming back is tried less and less often."""
        return min(_LONGEST_DELAY_S, 2.0 ** min(self.fruitless - 2, 10)) if self.fruitless > 1 else 0.0

    def after(self, kind: Kind, bore_fruit: bool, is_elastic: bool) -> Tally:
        tally = replace(self, fruitless=0 if bore_fruit else self.fruitless + 1)
        if kind == "preempted":
            return replace(tally, preemptions=self.preemptions + 1)
        is_expected = kind == "resize" or (kind == "host-lost" and is_elastic)
        return tally if is_expected else replace(tally, failures=self.failures + 1)

    def is_within(self, config: FailureConfig) -> bool:
        counts = ((self.failures, config.max_failures), (self.preemptions, config.max_preemption_failures))
        return all(limit == -1 or count <= limit for count, limit in counts)
