"""What a run asks for, and what a cluster has."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from trainwire._config import ScalingConfig, resources_of
from trainwire._config.hosts import matching, parse_excluded
from trainwire._net.survey import Contact

Resources = Mapping[str, float]
Selector = tuple[tuple[str, str], ...]

_SLACK = 1e-6
_UNLIMITED = 1 << 30


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    total: Resources
    free: Resources
    labels: Mapping[str, str] = field(default_factory=dict)
    is_head: bool = False
    contact: Contact = field(default_factory=Contact)

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.id, self.name, self.contact.known_as


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]  # in the order of ranks
    has_autoscaler: bool = False


@dataclass(frozen=True)
class Request:
    least: int
    most: int
    each: Resources
    strategy: str = "PACK"
    selectors: tuple[Selector, ...] = ((),)  # one for all workers, or one for each
    per_host: int | None = None
    exclude_head: bool = False
    aside: Resources = field(default_factory=dict)  # reserved once, for no worker
    excluded: frozenset[str] = frozenset()

    @classmethod
    def of(cls, scaling: ScalingConfig) -> Request:
        given = scaling.label_selector
        selectors = tuple(tuple(sorted((one or {}).items())) for one in (given if isinstance(given, list) else [given]))
        aside = {name: float(amount) for name, amount in (scaling.trainer_resources or {}).items() if amount}
        return cls(
            scaling.min_workers,
            scaling.max_workers,
            resources_of(scaling),
            scaling.placement_strategy,
            selectors,
            scaling.workers_per_host,
            scaling.exclude_head,
            aside,
            parse_excluded(scaling.exclude_hosts, "exclude_hosts"),
        )

    def excludes(self, node: Node) -> bool:
        return bool(self.excluded and matching(self.excluded, *node.aliases))

    def admits(self, node: Node, selector: Selector) -> bool:
        if (self.exclude_head and node.is_head) or self.excludes(node):
            return False
        return all(_meets(node.labels.get(key), condition) for key, condition in selector)


@dataclass(frozen=True)
class Plan:
    workers: Mapping[str, int]  # by node, in the order of ranks
    aside_on: str | None = None

    @property
    def size(self) -> int:
        return sum(self.workers.values())

    def bundles(self, request: Request) -> dict[str, list[Resources]]:
        """What to reserve on each node, the workers' first."""
        bundles = {node: [request.each] * count for node, count in self.workers.items()}
        if self.aside_on:
            bundles.setdefault(self.aside_on, []).append(request.aside)
        return bundles


def room_for(each: Resources, available: Resources) -> int:
    return min(_times(name, amount, available.get(name, 0)) for name, amount in each.items())


def _times(name: str, amount: float, available: float) -> int:
    if math.isinf(available):
        return _UNLIMITED
    if name == "GPU" and amount < 1:  # a share cannot span two devices
        whole, part = divmod(available + _SLACK, 1)
        return int(whole) * int(1 / amount + _SLACK) + int(part / amount)
    return max(0, int(available / amount + _SLACK))


def _meets(value: str | None, condition: str) -> bool:
    """Ray's label selectors: a, !a, in(a,b) and !in(a,b)."""
    wanted = condition.removeprefix("!")
    values = [part.strip() for part in wanted[3:-1].split(",")] if wanted.startswith("in(") else [wanted]
    return (value in values) != condition.startswith("!")
