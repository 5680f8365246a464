"""Leads the hosts through the check: all together, then in pairs, then all that are sound."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from trainwire._background import Notify
from trainwire._net import messages
from trainwire._net.choose import Choice
from trainwire._net.explain.words import Names, count
from trainwire._net.pin import pin_for
from trainwire._net.report import TAKES_ADDRESSES, BadHost, Collectives, DeviceResult, GroupResult, Report
from trainwire._net.survey import ProbedHosts, ask, stop_listening

NO_TORCH = "the check needs PyTorch"
GROUP_LIMITS_S = {"gloo": 30.0, "nccl": 120.0}  # NCCL takes a minute to connect a large cluster
_IMPORT_LIMIT_S = 600.0
_NOTICE_EVERY_S = 30.0
_AFTER_ERROR_S = 1.0  # for the error that explains the first one
_MAX_PAIR_ROUNDS = 4
Group = tuple[int, ...]
SLOW = 0.5  # of the others' bus bandwidth
_CLEARLY_SLOW = 0.25  # above this, busy moments could explain two results


def add_collectives(
    cluster: ProbedHosts, report: Report, choice: Choice, notify: Notify, gpus: Sequence[Sequence[int]] = ()
) -> Report:
    """`gpus`: by host, those to check. Without any, NCCL takes all that a host has, and Gloo its CPU."""
    if report.backend in TAKES_ADDRESSES:
        return replace(report, collectives=Collectives(skipped=NO_TORCH))
    if choice.one_way:
        why = "some hosts connect in one direction only, so a pair of sound ones could fail"
        return replace(report, collectives=Collectives(skipped=why))
    collectives = _Check(cluster, report, choice, notify).run(gpus or [()] * len(report.hosts))
    stop_listening(cluster, report)
    return replace(report, collectives=collectives)


class _Check:
    def __init__(self, cluster: ProbedHosts, report: Report, choice: Choice, notify: Notify) -> None:
        self._cluster = cluster
        self._backend = report.backend
        self._names = Names(report.hosts)
        self._pins = [pin_for(report, choice, host) for host in range(len(report.hosts))]
        self._notify = notify
        self._progress: dict[int, messages.CheckProgress] = {}
        self._devices: dict[int, tuple[DeviceResult, ...]] = {}
        self._bad: dict[int, BadHost] = {}
        self._round = 0
        self._all_asked_at = time.monotonic()

    def run(self, gpus: Sequence[Sequence[int]]) -> Collectives:
        began = time.monotonic()
        self._start(gpus)
        if all(progress.lacks_torch for progress in self._progress.values()):
            return Collectives(skipped=NO_TORCH)
        together, pairs = self._together(), []
        if len(self._sound) > 2:
            pairs = self._in_pairs()
        elif len(self._sound) == 2 and together[-1].error:
            self._each_alone()
        if not together or tuple(self._sound) != together[-1].hosts:
            together += self._together()
        bad = tuple(self._bad[host] for host in sorted(self._bad))
        return Collectives(self._devices, tuple(together), tuple(pairs), bad, round(time.monotonic() - began, 3))

    @property
    def _sound(self) -> list[int]:
        return [host for host in range(len(self._pins)) if host not in self._bad]

    def _start(self, gpus: Sequence[Sequence[int]]) -> None:
        self._ask({h: messages.StartCheck(self._backend, tuple(gpus[h]), pin) for h, pin in enumerate(self._pins)})
        self._poll(lambda: self._without_port(self._sound), _IMPORT_LIMIT_S, "to import PyTorch for the check")
        for host, progress in self._progress.items():
            if progress.error or not progress.port:
                error = progress.error or f"it did not import PyTorch within {_IMPORT_LIMIT_S:g} s"
                self._bad[host] = BadHost(host, "failed", error)

    def _together(self) -> list[GroupResult]:
        """Again without any host whose own device has failed."""
        results: list[GroupResult] = []
        while self._sound and not (results and results[-1].hosts == tuple(self._sound)):
            results += self._run_round([tuple(self._sound)])
        return results

    def _in_pairs(self) -> list[GroupResult]:
        """Also when all has gone well, since only a comparison can show that the whole was slow."""
        hosts = self._sound
        usual = statistics.median_high(self._progress[host].devices for host in hosts)
        smaller = {host for host in hosts if self._progress[host].devices < usual}
        results: list[GroupResult] = []
        for _ in range(_MAX_PAIR_ROUNDS):
            if not self._sound or not (groups := Pairs(self._sound, results, smaller).next_round()):
                break
            results += self._run_round(groups)
        pairs = Pairs(self._sound or hosts, results, smaller)
        for host in pairs.at_fault():
            if speed := pairs.speeds[host]:
                self._bad[host] = BadHost(host, "slow", bus_gbytes=speed, usual_gbytes=pairs.usual_speed)
            else:
                failures = [result for result in results if host in result.hosts]
                self._blame(host, max(failures, key=lambda result: result.is_wrong))
        return results

    def _each_alone(self) -> None:
        failures = [result for result in self._run_round([(host,) for host in self._sound]) if result.error]
        if len(failures) == 1:
            self._blame(failures[0].hosts[0], failures[0])

    def _blame(self, host: int, result: GroupResult) -> None:
        self._bad.setdefault(host, BadHost(host, "wrong" if result.is_wrong else "failed", result.error))

    def _run_round(self, groups: Sequence[Group]) -> list[GroupResult]:
        """The groups work at the same time, each in new processes."""
        self._round += 1
        self._ask(dict(join for group in groups for join in self._joins(group)))
        failed_at: dict[Group, float] = {}

        def unfinished() -> list[int]:
            now = time.monotonic()
            for group in groups:
                if any(rank.error for host in group for rank in self._ranks(host)):
                    failed_at.setdefault(group, now)
            waiting = [group for group in groups if now - failed_at.get(group, now) < _AFTER_ERROR_S]
            return [host for group in waiting for host in group if not all(r.is_done for r in self._ranks(host))]

        limit_s = GROUP_LIMITS_S[self._backend]
        late = self._poll(unfinished, limit_s, "to finish the check")
        results = [self._result(group, limit_s) for group in groups]
        hosts = [host for group in groups for host in group]
        for host in hosts:
            self._judge_devices(host, limit_s if host in late else 0)
        self._ask(dict.fromkeys(hosts, messages.LeaveGroup()))
        return results

    def _joins(self, group: Group) -> Iterator[tuple[int, messages.JoinGroup]]:
        sizes = [self._progress[host].devices for host in group]
        store = self._pins[group[0]].ips[0], self._progress[group[0]].port
        for index, host in enumerate(group):
            yield host, messages.JoinGroup(self._round, *store, sum(sizes[:index]), sum(sizes))

    def _ranks(self, host: int) -> Sequence[messages.RankProgress]:
        progress = self._progress[host]
        if progress.error:
            return [messages.RankProgress(error=progress.error)]
        return progress.ranks if progress.round == self._round else [messages.RankProgress()]

    def _judge_devices(self, host: int, waited_s: float) -> None:
        """A device that fails by itself needs no partner to prove it."""
        ranks = self._ranks(host)
        if all(rank.device for rank in ranks):
            self._devices.setdefault(host, tuple(rank.device for rank in ranks if rank.device))
        for rank in ranks:
            if rank.error and not rank.device:
                self._bad.setdefault(host, BadHost(host, "wrong" if rank.is_wrong else "failed", rank.error))
            elif waited_s and not rank.device:
                self._bad.setdefault(host, BadHost(host, "failed", f"a matrix product took over {waited_s:g} s"))

    def _result(self, group: Group, limit_s: float) -> GroupResult:
        ranks = [rank for host in group for rank in self._ranks(host)]
        size = sum(self._progress[host].devices for host in group)
        networks = tuple(next((rank.network for rank in self._ranks(host) if rank.network), "") for host in group)
        result = GroupResult(group, size, round=self._round, networks=networks if any(networks) else ())
        if failed := [rank for rank in ranks if rank.error]:
            first = min(failed, key=lambda rank: (not rank.is_wrong, rank.blames_peer))
            return replace(result, error=first.error, is_wrong=first.is_wrong)
        if not all(rank.is_done for rank in ranks):
            return replace(result, error=f"the all-reduce of {count(size, 'rank')} did not end within {limit_s:g} s")
        return replace(result, bytes=ranks[0].bytes, seconds=max(rank.seconds for rank in ranks))

    def _without_port(self, hosts: Sequence[int]) -> list[int]:
        return [host for host in hosts if not (self._progress[host].port or self._progress[host].error)]

    def _poll(self, awaited: Callable[[], list[int]], limit_s: float, what: str) -> list[int]:
        """Returns the hosts that are still awaited at the limit."""
        began, notice_at = time.monotonic(), _NOTICE_EVERY_S
        while (hosts := awaited()) and (waited := time.monotonic() - began) < limit_s:
            if waited >= notice_at:
                notice_at += _NOTICE_EVERY_S
                self._notify(f"waiting up to {limit_s - waited:.0f} s for {self._names.of(hosts)} {what}")
            if time.monotonic() - self._all_asked_at >= _NOTICE_EVERY_S:  # an idle host gives up on a silent leader
                self._all_asked_at, hosts = time.monotonic(), list(self._progress)
            self._ask(dict.fromkeys(hosts, messages.PollCheck()))
        return hosts

    def _ask(self, requests: Mapping[int, messages.Request]) -> None:
        self._progress.update(zip(requests, ask(self._cluster, requests, messages.CheckProgress), strict=True))


class Pairs:
    """Which hosts to pair next, and what the pairs so far prove. A host is as good as its best pair."""

    def __init__(self, hosts: Sequence[int], results: Sequence[GroupResult], smaller: Collection[int] = ()) -> None:
        """`smaller`: hosts with fewer devices than most. They may have fewer network cards too, so may be slower."""
        self._hosts = hosts
        self._smaller = smaller
        self._met: dict[int, set[int]] = defaultdict(set)
        self.speeds = dict.fromkeys(hosts, 0.0)
        for result in results:
            if not self.speeds.keys() >= set(result.hosts):  # one of them has since failed by itself
                continue
            for host in result.hosts:
                self._met[host] |= set(result.hosts) - {host}
                self.speeds[host] = max(self.speeds[host], result.bus_gbytes)
        self._best = max(self.speeds.values())
        self._sound = {host for host in hosts if self._reaches(host, SLOW * self._best)}

    @property
    def usual_speed(self) -> float:
        return statistics.median_high([speed for speed in self.speeds.values() if speed] or [0.0])

    def next_round(self) -> list[tuple[int, ...]]:
        """At first, neighbours. Then each host that is in doubt meets the fastest one that it has not met."""
        in_doubt = [host for host in self._hosts if self._is_in_doubt(host)]
        others = self._sound.difference(in_doubt)
        free = dict.fromkeys(sorted([*others, *in_doubt], key=lambda host: (-self.speeds[host], host)))
        pairs: list[tuple[int, ...]] = []
        for host in in_doubt:
            if host in free:
                partner = next((other for other in free if other != host and other not in self._met[host]), None)
                if partner is not None:
                    pairs.append((min(host, partner), max(host, partner)))
                    del free[host], free[partner]
        return pairs

    def at_fault(self) -> list[int]:
        """Those that failed or were slow with every partner, also with one that did well elsewhere."""
        least = SLOW * self.usual_speed
        return [host for host in self._hosts if not self._reaches(host, least) and not self._is_in_doubt(host)]

    def _reaches(self, host: int, least: float) -> bool:
        return self.speeds[host] > 0 and (self.speeds[host] >= least or host in self._smaller)

    def _is_in_doubt(self, host: int) -> bool:
        partners = self._met[host]
        if host in self._sound:  # of three hosts, the two pairs that have met may both hold the slow one
            return len(self._hosts) == 3 and len(partners) < 2
        needed = 1 if self.speeds[host] < _CLEARLY_SLOW * self._best else min(3, len(self._sound) or 1)
        fair_partners = (partners & self._sound).difference(self._smaller if self.speeds[host] else ())
        return len(partners) < 2 or len(fair_partners) < needed
