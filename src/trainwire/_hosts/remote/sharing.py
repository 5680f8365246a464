"""Shares workers out among a fixed list of hosts."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Collection, Mapping

from trainwire._config import ScalingConfig, resources_of
from trainwire._net.report import parse_ip
from trainwire._net.survey import Contact
from trainwire._placement.model import Node
from trainwire._protocol.login import HostFacts


class Shares:
    def __init__(self, slots: Mapping[str, int]) -> None:
        """`slots`: by host, how many workers it takes, or 0 for as many as suits it."""
        self._slots = dict(slots)
        self._cpus_each = 0.0

    def leave_out(self, host: str) -> None:
        self._slots.pop(host, None)

    def node(self, host: str, facts: HostFacts) -> Node:
        total = {"CPU": facts.cpus, "memory": facts.memory, "GPU": len(facts.gpus)}
        # As on one machine, CPUs may be oversubscribed. They only carry the limit on the number of workers.
        room = self._slots[host] * self._cpus_each or math.inf
        contact = Contact()
        if facts.reached_at:
            with contextlib.suppress(ValueError):
                contact = Contact(str(parse_ip(facts.reached_at[0])), (facts.reached_at[1],))
        return Node(host, facts.name, total, {**total, "CPU": room}, {}, False, contact)

    def share_out(
        self, scaling: ScalingConfig, left_open: Collection[str], facts: Mapping[str, HostFacts]
    ) -> ScalingConfig:
        """One worker for each GPU, or else for each host. Workers without GPUs are spread evenly."""
        gpus = {host: len(one.gpus) for host, one in facts.items()}
        wanted = [scaling.workers_per_host or self._slots[host] for host in facts]
        is_enough = all(have >= max(1, want) for have, want in zip(gpus.values(), wanted, strict=True))
        if "gpus" in left_open and is_enough and sum(gpus.values()) >= scaling.min_workers:
            resources = {**(scaling.resources_per_worker or {}), "GPU": 1}
            scaling = dataclasses.replace(scaling, use_gpu=True, resources_per_worker=resources)
        if "workers" in left_open:
            each = scaling.num_gpus_per_worker
            fitting = [int(have / each + 1e-9) if each else 1 for have in gpus.values()]
            workers = sum(want or fits for want, fits in zip(wanted, fitting, strict=True))
            scaling = dataclasses.replace(scaling, num_workers=max(1, workers))
        if not (scaling.use_gpu or scaling.workers_per_host or scaling.placement_strategy == "STRICT_PACK"):
            share = max(
                self._even_share(scaling.max_workers, self._slots), self._even_share(scaling.min_workers, facts)
            )
            self._slots = {host: slots or share for host, slots in self._slots.items()}
        self._cpus_each = resources_of(scaling).get("CPU", 0)
        return scaling

    def _even_share(self, workers: int, hosts: Collection[str]) -> int:
        """For each of those hosts whose slots are not given."""
        rest = workers - sum(self._slots[host] for host in hosts)
        return max(1, math.ceil(rest / max(1, sum(not self._slots[host] for host in hosts))))
