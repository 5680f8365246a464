"""Who competes for each rank's CPUs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trainwire._protocol.events import TimeUse

_MOST = 0.75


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
