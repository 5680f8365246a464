"""One verdict on a job's speed, and each cause that slows it down."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trainwire._agent.protocol.events import TimeUse
from trainwire._boot._trainwire_activity import CHECKPOINT, COMPUTE, DATA, SLEEP
from trainwire._boot._trainwire_ddp.settings import suggest
from trainwire._diagnosis.gpu_speed import find_slow_gpu, idle_share
from trainwire._diagnosis.sharding import better_layout
from trainwire._diagnosis.time_split import Observed, TimeSplit, mean, split_by_rank
from trainwire._net.explain.words import count, listing, ranks, speed
from trainwire._net.timing import TimedLink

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
    "collecting": "collecting garbage",
    "sleep": "asleep",
}
Kind = Literal[
    "fine",
    "link",
    "network",
    "data",
    "compute",
    "threads",
    "checkpoints",
    "accumulation",
    "garbage",
    "sleep",
    "sharding",
    "gpu",
]
_WORTH_SAYING = 0.15  # of the time
_FULL = 0.6
_MISMEASURED = 1.25
_STARVED = 0.2  # of the time, ready to run with no CPU free
_ALIKE = 0.6
_FEWER_STEPS = 0.67
_ENOUGH_STEPS = 8
_MOST = 0.75


@dataclass(frozen=True)
class SlowVerdict:
    observed: Observed
    splits: Sequence[TimeSplit]  # by rank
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
        own = 1 - split.peers - split.network
        if use.on_gpu or not use.running_s:
            return own
        running, awake = use.running_s / use.seconds, (use.running_s + use.queued_s) / use.seconds
        crowding = max(workers / max(int(use.cpus, 16).bit_count(), 1), 1)
        return max(own - awake, 0) + running * crowding

    def text(self) -> str:
        lines = [self._headline(), f"{self.cause.text} {self.cause.fix}".strip(), self._comparison()]
        if idle := [share for use in self.observed.uses if (share := idle_share(use)) is not None]:
            lines.append(f"By CUDA events, a GPU is idle between passes for {statistics.fmean(idle):.0%} of the time.")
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
        if self.cause.kind in ("link", "sharding"):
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
    return SlowVerdict(observed, splits, SlowCauses(observed, splits).main())


def _rounded(split: TimeSplit) -> dict[str, float]:
    return {name: round(share, 3) for name, share in split._asdict().items()}


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


# Each thing that can slow a job down, with the share of the time that it costs.


@dataclass(frozen=True)
class Cause:
    kind: Kind
    loss: float
    text: str
    fix: str
    ranks: tuple[int, ...] = ()  # where some ranks hold up the rest
    is_avoidable: bool = True  # False for what the user has plainly chosen, which is never said unasked


def _is_full(link: TimedLink | None, network_share: float) -> bool:
    """Whether the bytes that moved explain the time spent waiting for the network."""
    if not (link and link.mbit_in_use):
        return False
    return _FULL * network_share <= link.mbit_in_use / link.mbit <= _MISMEASURED


class SlowCauses:
    def __init__(self, observed: Observed, splits: Sequence[TimeSplit]) -> None:
        self._observed = observed
        self._hosts = observed.hosts
        self._uses = observed.uses
        self._link = observed.link
        self._splits = splits
        self._pools = pools_by_rank(observed.uses)

    def main(self) -> Cause:
        found = (self._threads(), self._checkpoints(), self._data(), self._slow_ranks(), self._busy_host())
        more = (self._fewer_steps(), self._garbage(), self._sleep(), self._slow_gpu())
        own = max(filter(None, (*found, *more)), key=lambda cause: cause.loss)
        network = self._accumulation() or self._network()
        # Unless a link is full, slow collectives may only be a side effect, and there is less to do about them.
        weight = 1.0 if network.kind in ("link", "sharding", "accumulation") else 0.5
        if own.loss >= max(weight * network.loss, _WORTH_SAYING):
            return own
        # Sums in shared memory count as computing, so needless ones cost more than the wait shows.
        is_worth_saying = network.loss >= _WORTH_SAYING or network.kind == "accumulation"
        return network if is_worth_saying else Cause("fine", 0.0, "Little time is lost.", "")

    def _accumulation(self) -> Cause | None:
        """It comes before all else that could be said of the network, since its fix changes no result."""
        use, share = self._uses[0], self._splits[0].network
        if not use.steps or (times := round(use.all_reduces / use.steps)) < 2:
            return None
        saved = (share + min(split.peers for split in self._splits)) * (1 - 1 / times)
        fix = (
            "Make all but the last pass of a step under model.no_sync(). That gives the same result, "
            f"at least {1 / (1 - saved):.1f} times as fast."
        )
        return Cause("accumulation", saved, f"Gradients are averaged {times} times for each step.", fix)

    def _garbage(self) -> Cause:
        """Ranks that collect at different steps each wait for the others' collections too."""
        rank = max(range(len(self._splits)), key=lambda rank: self._splits[rank].collecting)
        share, others = self._splits[rank].collecting, sum(split.collecting for split in self._splits)
        loss = share + min(others - share, self._splits[rank].peers + self._splits[rank].network)
        text = f"The time goes to garbage collection: Python's collector takes {share:.0%} of it on {self._who([rank])}"
        text += ", and every rank waits for whichever is collecting." if len(self._splits) > 1 else "."
        fix = (
            "Call gc.freeze() once the data is loaded, "
            "or gc.disable() and then gc.collect() at the same step on all ranks."
        )
        return Cause("garbage", loss, text, fix)

    def _sleep(self) -> Cause:
        rank = min(range(len(self._splits)), key=lambda rank: self._splits[rank].sleep)
        text = f"The job sleeps {(share := self._splits[rank].sleep):.0%} of the time{self._where(rank, SLEEP)}."
        return Cause("sleep", share, text, "", is_avoidable=False)

    def _network(self) -> Cause:
        share, link = self._splits[0].network, self._link
        if link and _is_full(link, share):
            text = f"The link between {link.source} and {link.target} is full."
            if layout := better_layout(self._observed):
                text += " The model is sharded across hosts, so its weights cross that link for every batch."
                return Cause("sharding", share, text, layout)
            return Cause("link", share, text, self._sending_less(share))
        pool = max(self._pools, key=lambda pool: pool.workers - pool.cpus)
        if pool.workers > pool.cpus and pool.is_filled_by_job:
            text = f"The CPUs are oversubscribed: {pool.workers:.0f} workers share {count(pool.cpus, 'CPU')}."
            return Cause("threads", share, text, "Fewer workers would do as much.", is_avoidable=False)
        text = "The ranks spend much of each step in collectives, though no link is known to be full."
        fix = "Give each step more work, with larger batches, or make fewer collectives, such as those for logging."
        return Cause("network", share, text, fix, is_avoidable=len(set(self._hosts)) > 1)

    def _sending_less(self, network_share: float) -> str:
        in_use = self._uses[0].ddp_setting
        if in_use is None or not (best := suggest(1 - network_share, network_share, in_use)):
            return "Larger batches, or gradient accumulation, send less for each sample."
        return f"{best.flag} would make it about {best.gain:.1f} times as fast, though with other arithmetic."

    def _threads(self) -> Cause | None:
        rank = max(range(len(self._pools)), key=lambda rank: self._pools[rank].threads - self._pools[rank].cpus)
        pool, use = self._pools[rank], self._uses[rank]
        has_surplus = pool.cpus and pool.threads >= 1.5 * max(pool.cpus, pool.workers)
        if not (has_surplus and (pool.is_filled_by_job or _queued(use) >= _STARVED)):
            return None
        split, each = self._splits[rank], max(int(pool.cpus / pool.workers), 1)
        loss = max((split.compute + split.data) * (1 - pool.cpus / pool.threads), _queued(use))
        threads = f"{pool.threads:.0f} threads compete for {count(pool.cpus, 'CPU')}"
        fix = f"Set OMP_NUM_THREADS={each}, and remove any torch.set_num_threads() that asks for more."
        return Cause("threads", loss, f"The CPUs are oversubscribed: on {self._hosts[rank]}, {threads}.", fix)

    def _checkpoints(self) -> Cause:
        rank = max(range(len(self._splits)), key=lambda rank: self._splits[rank].checkpoint)
        share = self._splits[rank].checkpoint
        text = f"Checkpoints block the step: {self._who([rank])} spends {share:.0%} of its time saving"
        fix = "Save less often, or in the background, as trainwire.torch.Progress and async_save() do."
        return Cause("checkpoints", share, f"{text}{self._where(rank, CHECKPOINT)}.", fix)

    def _data(self) -> Cause:
        shares = [split.data for split in self._splits]
        slow, excess = _stand_out(shares)
        worst, fix = slow[0], "Give the DataLoader more workers (num_workers), or keep the data on a faster disk."
        waits = f"for data {shares[worst]:.0%} of the time{self._where(worst, DATA)}"
        if excess < shares[worst] / 2:
            return Cause("data", shares[worst], f"The data loader is too slow: the job waits {waits}.", fix)
        text = f"{self._slower(slow)}, because of data: rank {worst} waits {waits}."
        return Cause("data", shares[worst], text, fix, tuple(slow))

    def _slow_ranks(self) -> Cause | None:
        shares = [split.compute + split.sleep for split in self._splits]
        slow, excess = _stand_out(shares)
        worst = slow[0]
        # A rank that computes less only because it loads or saves more says nothing of this one.
        loss = min(excess, max(split.peers for split in self._splits) - self._splits[worst].peers)
        if loss <= 0:
            return None
        if self._splits[worst].sleep - min(split.sleep for split in self._splits) > excess / 2:
            text = f"{self._slower(slow)}: rank {worst} sleeps {self._splits[worst].sleep:.0%} of the time"
            return Cause("sleep", loss, f"{text}{self._where(worst, SLEEP)}.", "Find what it waits for.", tuple(slow))
        text = f"{self._slower(slow)}, because of compute: rank {worst} "
        if self._has_neighbour(worst):
            return self._neighbour(worst, loss, text, tuple(slow))
        text += f"computes {shares[worst]:.0%} of the time{self._where(worst, COMPUTE)}, "
        text += f"and others {shares[worst] - excess:.0%}."
        return Cause("compute", loss, text, "Share the work out evenly, or see if that host is slower.", tuple(slow))

    def _slow_gpu(self) -> Cause | None:
        if not (slow := find_slow_gpu(self._uses)):
            return None
        host, text = self._hosts[slow.rank], f"{self._slower([slow.rank])}: {slow.text}"
        if throttled := self._observed.throttled.get(host):
            text += f" On {host}, the driver slows down {listing(throttled)}."
            return Cause("gpu", slow.loss, text, "Check that host's cooling and power, or leave it out.", (slow.rank,))
        fix = "See with nvidia-smi whether another process uses that GPU. If none does, share the work out evenly."
        return Cause("gpu", slow.loss, text, fix, (slow.rank,))

    def _busy_host(self) -> Cause | None:
        starved = [rank for rank in range(len(self._uses)) if self._has_neighbour(rank)]
        if not starved:
            return None
        worst = max(starved, key=lambda rank: _queued(self._uses[rank]))
        loss = _queued(self._uses[worst])
        starved = [rank for rank in starved if _queued(self._uses[rank]) >= _ALIKE * loss]
        if len(starved) == len(self._uses):
            return self._neighbour(worst, loss, f"The CPUs are oversubscribed: {self._who([worst])} ", ())
        text = f"{self._slower(starved)}, because of compute: rank {worst} "
        return self._neighbour(worst, loss, text, (worst, *sorted(set(starved) - {worst})))

    def _fewer_steps(self) -> Cause | None:
        """For ranks that do not wait for each other."""
        rates = {rank: use.steps / use.seconds for rank, use in enumerate(self._uses) if use.steps}
        if len(rates) < 2 or max(use.steps for use in self._uses) < _ENOUGH_STEPS:
            return None
        worst = min(rates, key=rates.__getitem__)
        ratio = rates[worst] / statistics.median(rate for rank, rate in rates.items() if rank != worst)
        if ratio > _FEWER_STEPS or self._splits[worst].peers + self._splits[worst].network >= _STARVED:
            return None
        text = f"{self._slower([worst])}: it makes {ratio:.0%} as many steps."
        return Cause("compute", 1 - ratio, text, "See if that host is slower, or has more to do.", (worst,))

    def _has_neighbour(self, rank: int) -> bool:
        pool, use = self._pools[rank], self._uses[rank]
        return _queued(use) >= _STARVED and use.queued_s >= use.running_s / 2 and not pool.is_filled_by_job

    def _neighbour(self, rank: int, loss: float, subject: str, slow: tuple[int, ...]) -> Cause:
        text = f"{subject}waits for a CPU {_queued(self._uses[rank]):.0%} of the time."
        fix = f"Other processes, or a container's CPU limit, take that time. Look with top on {self._hosts[rank]}."
        return Cause("compute", loss, text, fix, slow)

    def _who(self, group: Sequence[int]) -> str:
        return f"{ranks(group)} on {listing(list(dict.fromkeys(self._hosts[rank] for rank in sorted(group))))}"

    def _slower(self, group: Sequence[int]) -> str:
        return f"R{self._who(group)[1:]} {'is' if len(group) == 1 else 'are'} steadily slower than the rest"

    def _where(self, rank: int, activity: str) -> str:
        prefix = f"{activity} "
        lines = {line: samples for line, samples in self._uses[rank].lines.items() if line.startswith(prefix)}
        return f", mostly at {max(lines, key=lines.__getitem__).removeprefix(prefix)}" if lines else ""


def _queued(use: TimeUse) -> float:
    return min(use.queued_s / use.seconds, 1.0)


def _stand_out(shares: Sequence[float]) -> tuple[list[int], float]:
    """The ranks with much more than usual, the worst first, and its excess. Half of all may be slow, as one host's."""
    ordered = sorted(range(len(shares)), key=shares.__getitem__, reverse=True)
    usual, most = shares[ordered[3 * len(shares) // 4]], shares[ordered[0]]
    return [rank for rank in ordered if shares[rank] >= (usual + most) / 2], most - usual


# Who competes for each rank's CPUs.


@dataclass(frozen=True)
class CpuPool:
    """The CPUs that a rank may use, and what the whole job asks of them. Containers on one machine share a pool."""

    cpus: int
    workers: float
    threads: float  # that compute
    in_use: float  # CPUs kept busy by the job

    @property
    def is_filled_by_job(self) -> bool:
        return self.in_use >= _MOST * self.cpus > 0


def pools_by_rank(uses: Sequence[TimeUse]) -> list[CpuPool]:
    machines: dict[str, dict[int, list[TimeUse]]] = defaultdict(lambda: defaultdict(list))
    for use in uses:
        machines[use.machine][int(use.cpus, 16)].append(use)
    pools = {(name, mask): _pool(mask, machine) for name, machine in machines.items() for mask in machine}
    return [pools[use.machine, int(use.cpus, 16)] for use in uses]


def _pool(mask: int, machine: dict[int, list[TimeUse]]) -> CpuPool:
    workers = threads = in_use = 0.0
    for other, uses in machine.items():
        overlap = (mask & other).bit_count() / max(other.bit_count(), 1)
        workers += overlap * len(uses)
        threads += overlap * sum(use.busy_threads for use in uses)
        in_use += overlap * sum(use.cpu_s / use.seconds for use in uses)
    return CpuPool(mask.bit_count(), workers, threads, in_use)
