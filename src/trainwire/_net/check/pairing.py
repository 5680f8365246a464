"""Which hosts to pair next, and what the pairs so far prove. A host is as good as its best pair."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence

from trainwire._net.report import GroupResult

SLOW = 0.5  # of the others' bus bandwidth
_CLEARLY_SLOW = 0.25  # above this, busy moments could explain two results


class Pairs:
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
