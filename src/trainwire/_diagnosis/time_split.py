"""From each rank's samples to the shares of its time."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from trainwire._agent.protocol.events import TimeUse
from trainwire._boot._trainwire_activity import CHECKPOINT, COMPUTE, DATA, SLEEP, WAIT
from trainwire._diagnosis.gpu_speed import idle_share
from trainwire._net.timing import TimedLink

_MAX_LINES = 20
_COLLECTING = "collecting"


class TimeSplit(NamedTuple):
    """Shares that add up to 1."""

    compute: float
    data: float
    peers: float
    network: float
    checkpoint: float
    collecting: float = 0.0  # garbage
    sleep: float = 0.0


@dataclass(frozen=True)
class Observed:
    """A stretch of steady training."""

    hosts: Sequence[str]  # by rank
    uses: Sequence[TimeUse]  # by rank
    link: TimedLink | None = None  # the slowest that the job uses
    throttled: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by host, as in `Usage`

    @property
    def step_s(self) -> float | None:
        times = [use.seconds / use.steps for use in self.uses if use.steps]
        return statistics.median(times) if times else None


def total(uses: Sequence[TimeUse]) -> TimeUse:
    """Of one rank's."""
    return replace(
        uses[-1],
        seconds=sum(use.seconds for use in uses),
        steps=sum(use.steps for use in uses),
        awake=dict(_added(use.awake for use in uses)),
        asleep=dict(_added(use.asleep for use in uses)),
        lines=dict(_added(use.lines for use in uses).most_common(_MAX_LINES)),
        running_s=sum(use.running_s for use in uses),
        queued_s=sum(use.queued_s for use in uses),
        cpu_s=sum(use.cpu_s for use in uses),
        collecting_s=sum(use.collecting_s for use in uses),
        all_reduces=sum(use.all_reduces for use in uses),
        gpu_s={part: sum(use.gpu_s.get(part, 0.0) for use in uses) for one in uses for part in one.gpu_s},
        busy_threads=statistics.median_high(use.busy_threads for use in uses),
    )


def split_by_rank(observed: Observed) -> list[TimeSplit]:
    """In lock-step, the slowest rank waits only for the network. What another waits beyond that is for a peer."""
    shares = [_shares(use) for use in observed.uses]
    if any(use.on_gpu for use in observed.uses):
        shares = _with_hidden_waits(shares, observed.link)
    network = min(share[WAIT] for share in shares)
    return [
        TimeSplit(
            share[COMPUTE],
            share[DATA],
            share[WAIT] - network,
            network,
            share[CHECKPOINT],
            share[_COLLECTING],
            share[SLEEP],
        )
        for share in shares
    ]


def mean(splits: Sequence[TimeSplit]) -> TimeSplit:
    return TimeSplit(*map(statistics.fmean, zip(*splits, strict=True)))


def _added(counts: Iterable[dict[str, int]]) -> Counter[str]:
    added: Counter[str] = Counter()
    for count in counts:
        added.update(count)
    return added


def _shares(use: TimeUse) -> dict[str, float]:
    """The kernel knows exactly how long the thread was awake. Samples only have to divide that, and the rest."""
    awake, asleep = use.awake or {COMPUTE: 1}, use.asleep or use.awake or {COMPUTE: 1}
    if use.running_s:
        awake_share = min((use.running_s + use.queued_s) / use.seconds, 1.0)
    else:
        awake_share = sum(use.awake.values()) / max(sum(use.awake.values()) + sum(use.asleep.values()), 1)
    collecting = min(use.collecting_s / use.seconds, awake_share)
    shares = {
        activity: (awake_share - collecting) * _part(awake, activity) + (1 - awake_share) * _part(asleep, activity)
        for activity in (COMPUTE, DATA, CHECKPOINT, WAIT, SLEEP)
    }
    shares[_COLLECTING] = collecting
    if (idle := idle_share(use)) is not None:  # loading costs nothing while the GPU still has work
        hidden = max(shares[DATA] - idle, 0.0)
        shares[DATA], shares[COMPUTE] = shares[DATA] - hidden, shares[COMPUTE] + hidden
    return shares


def _part(samples: dict[str, int], activity: str) -> float:
    return samples.get(activity, 0) / max(sum(samples.values()), 1)


def _with_hidden_waits(shares: list[dict[str, float]], link: TimedLink | None) -> list[dict[str, float]]:
    """Python cannot tell a GPU that computes from one that waits, so the waits are inferred.

    Every rank waits while another loads or saves, and the network takes at least the time that the bytes need.
    """
    longest_pause = max(share[DATA] + share[CHECKPOINT] for share in shares)
    on_the_wire = link.mbit_in_use / link.mbit if link and link.mbit_in_use else 0.0
    inferred = []
    for share in shares:
        rest = share[COMPUTE] + share[WAIT]
        wait = min(longest_pause - share[DATA] - share[CHECKPOINT] + on_the_wire, rest)
        inferred.append({**share, COMPUTE: rest - wait, WAIT: wait})
    return inferred
