"""Thins the hosts' samples out into `usage` entries, which stay under 60 MB a month however many hosts there are."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from statistics import fmean

from msgspec import Struct, to_builtins
from msgspec.structs import asdict, replace

from trainwire._run.view.events import HostUsage

_HOSTS_PER_ENTRY = 16
_SHORTEST_GAP_S = 4.0  # less than a sampler's
_GAP_BY_AGE = 1 / 60
_LONGEST_GAP_S_PER_ROW = 15.0
_FORGET_AFTER_S = 30.0


class UsageLog:
    """An entry has a row for the whole job, and one for each host. Of many hosts, the extreme ones and some in turn."""

    def __init__(self, note: Callable[..., object], hosts: int, clock: Callable[[], float] = time.monotonic) -> None:
        """For one attempt on so many `hosts`. It calls `note("usage", **fields)`. Its own calls must not overlap."""
        self._note = note
        self._clock = clock
        self._began = clock()
        self._due = self._began + _SHORTEST_GAP_S
        self._expected = hosts
        self._hosts: dict[str, _Mean] = {}  # the one that was logged longest ago comes first

    def hear(self, host: str, sample: Struct) -> None:
        """`sample` is an agent's `Usage`."""
        now, usage = self._clock(), _row(host, sample)
        if host not in self._hosts:
            self._hosts[host] = _Mean(usage)
            if len(self._hosts) == self._expected:
                self._due = now
        self._hosts[host].add(usage, now)
        if now >= self._due:
            self.flush()

    def flush(self) -> None:
        """Call it before the end of the attempt is logged."""
        now = self._clock()
        if not any(mean.samples for mean in self._hosts.values()):
            return
        heard = {host: mean.usage for host, mean in self._hosts.items() if now - mean.heard_at < _FORGET_AFTER_S}
        shown = _worth_showing(heard)
        for host in shown:
            self._hosts[host] = self._hosts.pop(host)
        for mean in self._hosts.values():
            mean.samples = 0
        longest = _LONGEST_GAP_S_PER_ROW * max(len(shown), 4)
        self._due = now + min(max((now - self._began) * _GAP_BY_AGE, _SHORTEST_GAP_S), longest)
        if heard:
            rows = [_rounded(heard[host]) for host in shown]
            self._note("usage", count=len(heard), all=_rounded(_total(heard.values())), hosts=rows)


class _Mean:
    """Of one host's samples since the last entry. For memory, it is the peak that matters."""

    def __init__(self, usage: HostUsage) -> None:
        self.usage = usage
        self.samples = 0
        self.heard_at = 0.0

    def add(self, new: HostUsage, now: float) -> None:
        old, self.samples, self.heard_at = self.usage, self.samples + 1, now
        if self.samples == 1:
            self.usage = new
            return

        def mean(before: float, latest: float) -> float:
            return before + (latest - before) / self.samples

        self.usage = replace(
            new,
            cpus_busy=mean(old.cpus_busy, new.cpus_busy),
            memory=max(old.memory, new.memory),
            sent=mean(old.sent, new.sent),
            received=mean(old.received, new.received),
            gpus_busy=None if new.gpus_busy is None else mean(old.gpus_busy or 0, new.gpus_busy),
            gpu_memory=max(old.gpu_memory, new.gpu_memory),
        )


def _worth_showing(hosts: dict[str, HostUsage]) -> list[str]:
    extremes: list[Callable[[HostUsage], float]] = [
        lambda usage: usage.cpu_share,
        lambda usage: usage.memory_share,
        lambda usage: usage.gpu_memory_share,
        lambda usage: -(usage.gpus_busy or 0),
    ]
    extreme = [max(hosts, key=lambda host: score(hosts[host])) for score in extremes if hosts]
    return list(dict.fromkeys([*extreme, *hosts]))[:_HOSTS_PER_ENTRY]


def _total(hosts: Collection[HostUsage]) -> HostUsage:
    """Memory is that of the fullest host, and of the fullest GPU."""
    fullest = max(hosts, key=lambda usage: usage.memory_share)
    fullest_gpu = max(hosts, key=lambda usage: usage.gpu_memory_share)
    busy = [usage.gpus_busy for usage in hosts if usage.gpus_busy is not None]
    return HostUsage(
        cpus_busy=sum(usage.cpus_busy for usage in hosts),
        cpus=sum(usage.cpus for usage in hosts),
        memory=fullest.memory,
        memory_limit=fullest.memory_limit,
        sent=sum(usage.sent for usage in hosts),
        received=sum(usage.received for usage in hosts),
        gpus=sum(usage.gpus for usage in hosts),
        gpus_busy=fmean(busy) if busy else None,
        gpu_memory=fullest_gpu.gpu_memory,
        gpu_memory_limit=fullest_gpu.gpu_memory_limit,
    )


def _row(host: str, sample: Struct) -> HostUsage:
    """With the busiest interface alone, since a bond, a bridge or a VLAN counts the same bytes again."""
    fields = asdict(sample)
    traffic = fields.pop("traffic")
    interface = max(traffic, key=lambda name: sum(traffic[name]), default="")
    sent, received = traffic.get(interface, (0.0, 0.0))
    del fields["throttled"]  # only a verdict uses it
    return HostUsage(host=host, interface=interface, sent=sent, received=received, **fields)


def _rounded(usage: HostUsage) -> dict[str, object]:
    return {name: round(value, 2) if isinstance(value, float) else value for name, value in to_builtins(usage).items()}
