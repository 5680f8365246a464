"""One verdict on a job's speed, in words and in figures."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainwire._diagnosis.slow.causes import Cause, Causes
from trainwire._diagnosis.slow.split import Observed, Split, mean, split_by_rank
from trainwire._net.explain.words import speed

MUCH = 0.3  # of the time
MAX_LISTED = 64
_WITHIN_HOST_MBIT = 8000.0  # about what Gloo moves over loopback
_ON_GPUS = "On GPUs the waits are inferred, from the other ranks and from the bytes that moved."
_WORDS = {
    "compute": "computing",
    "data": "waiting for data",
    "peers": "waiting for a slower rank",
    "network": "waiting for the network",
    "checkpoint": "saving checkpoints",
}


@dataclass(frozen=True)
class SlowVerdict:
    observed: Observed
    splits: Sequence[Split]  # by rank
    cause: Cause

    @property
    def one_host_speed(self) -> float | None:
        """In samples a second, of the first host's workers alone, against this job's. Each keeps its batch size."""
        hosts, link = self.observed.hosts, self.observed.link
        if len(set(hosts)) == 1:
            return None
        first = [rank for rank, host in enumerate(hosts) if host == hosts[0]]
        busy = statistics.fmean(self._busy_alone(rank, len(first)) for rank in first)
        # Its workers would still add up their gradients, which on CPUs takes time for each byte.
        if len(first) > 1 and link and link.mbit_in_use and not self.observed.uses[0].on_gpu:
            busy += min(link.mbit_in_use / _WITHIN_HOST_MBIT, self.splits[0].network)
        return len(first) / len(hosts) / max(busy, 0.001)

    def _busy_alone(self, rank: int, workers: int) -> float:
        """The share of the present step that the rank's own work would take, with no other host on its machine."""
        split, use = self.splits[rank], self.observed.uses[rank]
        own = split.compute + split.data + split.checkpoint
        if use.on_gpu or not use.running_s:
            return own
        running, awake = use.running_s / use.seconds, (use.running_s + use.queued_s) / use.seconds
        crowding = max(workers / max(int(use.cpus, 16).bit_count(), 1), 1)
        return max(own - awake, 0) + running * crowding

    def text(self) -> str:
        lines = [self._headline(), f"{self.cause.text} {self.cause.fix}".strip(), self._comparison()]
        if any(use.on_gpu for use in self.observed.uses) and len(self.splits) > 1:
            lines.append(_ON_GPUS)
        return "\n".join(filter(None, lines))

    def fields(self) -> dict[str, Any]:
        """For the log."""
        step_s, one_host = self.observed.step_s, self.one_host_speed
        by_waiting = sorted(range(len(self.splits)), key=lambda rank: self.splits[rank].peers)
        half = MAX_LISTED // 2
        listed = sorted({*by_waiting[:half], *by_waiting[-half:]})
        return {
            "step_s": step_s and round(step_s, 6),
            "split": _rounded(mean(self.splits)),
            "ranks": [
                {"rank": rank, "host": self.observed.hosts[rank], **_rounded(self.splits[rank])} for rank in listed
            ],
            "cause": self.cause.kind,
            "one_host_speed": one_host and round(one_host, 2),
            "text": self.text(),
        }

    def _headline(self) -> str:
        shares = sorted(mean(self.splits)._asdict().items(), key=lambda item: item[1], reverse=True)
        parts = [f"{share:.0%} {self._words_for(name)}" for name, share in shares if share >= 0.01]
        step_s = self.observed.step_s
        start = f"A step takes {_duration(step_s)}:" if step_s else "The job's time is"
        return f"{start} {', '.join(parts)}."

    def _words_for(self, name: str) -> str:
        link = self.observed.link
        if name != "network":
            return _WORDS[name]
        if len(set(self.observed.hosts)) == 1:
            return "in collectives on this host"
        if not (link and link.mbit_in_use is not None):
            return _WORDS[name]
        if self.cause.kind == "link":
            return f"{_WORDS[name]} ({link.interface}, {speed(link.mbit)}, full)"
        return f"{_WORDS[name]} ({link.interface} carries {speed(link.mbit_in_use)} of {speed(link.mbit)})"

    def _comparison(self) -> str:
        if (ratio := self.one_host_speed) is None:
            return ""
        hosts = len(set(self.observed.hosts))
        these = "these two" if hosts == 2 else f"these {hosts}"
        if ratio >= 1:
            return f"One host alone would be {ratio:.1f} times as fast as {these}."
        return f"One host alone would be slower: {these} are {1 / ratio:.1f} times as fast."


def judge_speed(observed: Observed) -> SlowVerdict:
    splits = split_by_rank(observed)
    return SlowVerdict(observed, splits, Causes(observed, splits).main())


def _rounded(split: Split) -> dict[str, float]:
    return {name: round(share, 3) for name, share in split._asdict().items()}


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
