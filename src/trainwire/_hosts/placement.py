"""Where workers go: what a run asks for, what a cluster has, the plan, and words for it. All of it is pure."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainwire._net.explain.words import Names, count, listing, ranks
from trainwire._net.survey import Contact
from trainwire._run.config import ScalingConfig, resources_of
from trainwire._run.config.checks import spell
from trainwire._run.config.hosts import matching, parse_excluded
from trainwire._run.config.scaling import SMALLEST_AMOUNT

Resources = Mapping[str, float]
Selector = tuple[tuple[str, str], ...]
_SLACK = 1e-6
_UNLIMITED = 1 << 30
_LOOSER = {"STRICT_SPREAD": "SPREAD", "STRICT_PACK": "PACK"}
_ACCELERATOR = "accelerator_type:"
_MAX_HOSTS_SHOWN = 6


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
class Placement:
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


# Decides how many workers each node gets.


def plan(request: Request, nodes: Sequence[Node], keep: Mapping[str, int] | None = None) -> Placement | None:
    """As many workers as fit into what is free, or None if that is too few. Those in `keep` stay where they can."""
    if not request.aside:
        return _plan_workers(request, nodes, keep or {})
    plans = []
    for host in (node for node in nodes if room_for(request.aside, node.free)):
        free = {name: amount - request.aside.get(name, 0) for name, amount in host.free.items()}
        rest = [replace(node, free=free) if node is host else node for node in nodes]
        if found := _plan_workers(request, rest, keep or {}):
            plans.append(replace(found, aside_on=host.id))
            if found.size == request.most:
                break
    return max(plans, key=lambda found: found.size, default=None)


def if_idle(nodes: Sequence[Node]) -> list[Node]:
    return [replace(node, free={**node.total, **_unlimited(node)}) for node in nodes]


def _unlimited(node: Node) -> dict[str, float]:
    return {name: amount for name, amount in node.free.items() if amount > node.total.get(name, 0)}


def _plan_workers(request: Request, nodes: Sequence[Node], keep: Mapping[str, int]) -> Placement | None:
    unit = request.per_host or 1  # workers are placed in such groups
    most_on_one = 1 if request.per_host or request.strategy == "STRICT_SPREAD" else request.most
    kinds = set(request.selectors)
    admitted = {kind: [i for i, node in enumerate(nodes) if request.admits(node, kind)] for kind in kinds}
    usable = set().union(*admitted.values())
    room = [min(most_on_one, room_for(request.each, n.free) // unit) * (i in usable) for i, n in enumerate(nodes)]
    ceiling = max(room, default=0) if request.strategy == "STRICT_PACK" else sum(room)
    for units in range(min(request.most // unit, ceiling), request.least // unit - 1, -1):
        wanted = list(request.selectors[:units]) if len(request.selectors) > 1 else [request.selectors[0]] * units
        if request.strategy == "STRICT_PACK":
            loads = _on_one(wanted, admitted, room, [node.id in keep for node in nodes])
        else:
            seating = _Seating(admitted, [min(units, most) for most in room], request.strategy == "PACK")
            loads = seating.seat_all(wanted, [keep.get(node.id, 0) // unit for node in nodes])
        if loads:
            return Placement({node.id: load * unit for node, load in zip(nodes, loads, strict=True) if load})
    return None


def _on_one(
    wanted: Sequence[Selector], admitted: Mapping[Selector, list[int]], room: Sequence[int], is_kept: Sequence[bool]
) -> list[int] | None:
    common = set.intersection(*(set(admitted[kind]) for kind in set(wanted)))
    fitting = sorted((index for index in common if room[index] >= len(wanted)), key=lambda i: (not is_kept[i], i))
    return [len(wanted) * (index == fitting[0]) for index in range(len(room))] if fitting else None


class _Seating:
    """A bipartite matching, so that workers with different selectors fit whenever they can."""

    def __init__(self, admitted: Mapping[Selector, list[int]], room: Sequence[int], packs: bool) -> None:
        self._admitted = admitted
        self._room = room
        self._packs = packs
        self._loads = [0] * len(room)
        self._seated: list[Counter[Selector]] = [Counter() for _ in room]

    def seat_all(self, wanted: Sequence[Selector], kept: Sequence[int]) -> list[int] | None:
        def preference(index: int) -> tuple[int, ...]:
            load = self._loads[index]
            return (load >= kept[index], *((load == 0, -self._room[index]) if self._packs else (load,)), index)

        for kind in sorted(wanted, key=lambda kind: len(self._admitted[kind])):
            if open_nodes := [index for index in self._admitted[kind] if self._loads[index] < self._room[index]]:
                self._move(kind, min(open_nodes, key=preference), 1)
            elif not self._make_room(kind, set()):
                return None
        return self._loads

    def _make_room(self, kind: Selector, tried: set[int]) -> bool:
        fresh = [index for index in self._admitted[kind] if index not in tried]
        tried.update(fresh)
        for index in fresh:
            if self._loads[index] >= self._room[index]:
                other = next((other for other in +self._seated[index] if self._make_room(other, tried)), None)
                if other is None:
                    continue
                self._move(other, index, -1)
            self._move(kind, index, 1)
            return True
        return False

    def _move(self, kind: Selector, index: int, change: int) -> None:
        self._loads[index] += change
        self._seated[index][kind] += change


# Words for a placement, and for a request that has none.


def amount_of(name: str, amount: float) -> str:
    if name.startswith(_ACCELERATOR):
        return f"a {name.removeprefix(_ACCELERATOR)} accelerator"
    return f"{amount / 2**30:.3g} GiB of memory" if name == "memory" else f"{round(amount, 4):g} {name}"


def amounts(resources: Resources, times: int = 1) -> str:
    return " and ".join(amount_of(name, amount * times) for name, amount in resources.items())


def ranks_by_node(found: Placement) -> dict[str, range]:
    spans, first = {}, 0
    for node, workers in found.workers.items():
        spans[node] = range(first, first := first + workers)
    return spans


def describe(found: Placement, nodes: Sequence[Node]) -> str:
    names, spans = Names(nodes), ranks_by_node(found)
    parts = [f"{ranks(spans[node.id])} on {names[index]}" for index, node in enumerate(nodes) if node.id in spans]
    hidden = len(parts) - _MAX_HOSTS_SHOWN
    return ", ".join(parts if hidden < 2 else [*parts[:_MAX_HOSTS_SHOWN], f"the rest on {hidden} more hosts"])


def note_idle_hosts(request: Request, found: Placement, nodes: Sequence[Node]) -> str:
    """Empty unless all workers share a host that they need not share."""
    if len(found.workers) > 1 or found.size == 1 or request.per_host:
        return ""
    spread = plan(replace(request, least=found.size, most=found.size, strategy="SPREAD"), nodes)
    if not spread or len(spread.workers) == 1:
        return ""
    idle = listing([node.name for node in nodes if node.id in spread.workers and node.id not in found.workers])
    return (
        f"all workers share one host, though there is room on {idle}, because {request.strategy} fills one host "
        f"first; to spread them, set {spell('placement_strategy', 'SPREAD')} or {spell('workers_per_host')}"
    )


def explain_shortfall(request: Request, nodes: Sequence[Node]) -> str:
    """The arithmetic of what is missing now, and the nearest requests that fit."""
    idle = if_idle(nodes)
    if plan(request, idle):
        return f"{_arithmetic(request, nodes, ' free')} The rest is in use by other work."
    return " ".join([_arithmetic(request, idle, ""), *_ways_out(request, idle)])


def _arithmetic(request: Request, everywhere: Sequence[Node], free: str) -> str:
    workers, each = request.least, request.each
    for selector in dict.fromkeys(request.selectors[:workers]):
        if not any(request.admits(node, selector) for node in everywhere):
            return _nothing_admitted(request, dict(selector), everywhere)
    nodes = [node for node in everywhere if any(request.admits(node, kind) for kind in set(request.selectors))]
    limits = {
        "exclude_head": request.exclude_head,
        "exclude_hosts": bool(request.excluded),
        "label_selector": any(request.selectors),
    }
    rules = [spell(name) for name, is_on in limits.items() if is_on]
    cluster = "the cluster" if len(nodes) == len(everywhere) else f"within {' and '.join(rules)}, the cluster"
    for name in each:
        if not any(node.total.get(name) for node in nodes):
            return f"Each worker needs {amount_of(name, each[name])}; {cluster} has none.{_near_names(name, nodes)}"

    room = [room_for(each, node.free) for node in nodes]
    if group := request.per_host or (request.strategy == "STRICT_SPREAD" and 1):
        rule = spell("workers_per_host", group) if request.per_host else "STRICT_SPREAD"
        if (hosts := sum(most >= group for most in room)) < workers // group:
            needed = f"{count(workers // group, 'host')} with {amounts(each, group)}{free}"
            return f"{rule} needs {needed}; {cluster} has {hosts}."
    if request.strategy == "STRICT_PACK" and max(room) < workers:
        return f"STRICT_PACK needs one host with {amounts(each, workers)}{free}; the best has room for {max(room)}."
    who = f"{count(workers, 'worker')} with {amounts(each)}{' each need' if workers > 1 else ' needs'}"
    for name, amount in each.items():
        there = sum(node.free.get(name, 0) for node in nodes)
        if there < workers * amount - SMALLEST_AMOUNT / 2:
            return f"{who} {amount_of(name, workers * amount)}; {cluster} has {amount_of(name, there)}{free}."
    if sum(room) < workers:
        sizes = listing([amounts({name: node.free.get(name, 0) for name in each}) for node in nodes])
        return (
            f"{who} {amounts(each, workers)}. There is that much{free} in total, but a worker cannot span hosts: "
            f"they have {sizes}, which is room for {sum(room)}."
        )
    if request.aside and plan(replace(request, aside={}), everywhere):
        return f"The workers fit, but leave no room for trainer_resources of {amounts(request.aside)}."
    return f"There is room for {count(workers, 'worker')}, but not on the hosts that their label selectors name."


def _nothing_admitted(request: Request, selector: dict[str, str], nodes: Sequence[Node]) -> str:
    if not nodes:
        return "The cluster has no host that can take workers."
    if not (nodes := [node for node in nodes if not request.excludes(node)]):
        return f"{spell('exclude_hosts')} leaves no host."
    if request.exclude_head and all(node.is_head for node in nodes):
        return f"{spell('exclude_head')} leaves no host: there is only the head."
    values = {key: sorted({node.labels[key] for node in nodes if key in node.labels}) for key in selector}
    known = "; ".join(f"{key} is {listing(seen)}" if seen else f"none has {key}" for key, seen in values.items())
    return f"No host{' but the head' * request.exclude_head} matches {spell('label_selector', selector)}: {known}."


def _near_names(name: str, nodes: Sequence[Node]) -> str:
    builtin = ("CPU", "GPU", "memory", "object_store_memory")
    others = {other for node in nodes for other in node.total if other not in builtin}
    alike = sorted(other for other in others if other.startswith(_ACCELERATOR) == name.startswith(_ACCELERATOR))
    return f" It has {listing([other.removeprefix(_ACCELERATOR) for other in alike])}." * bool(
        alike and name not in builtin
    )


def _ways_out(request: Request, nodes: Sequence[Node]) -> Iterator[str]:
    """Each is checked by planning it."""
    loose = replace(request, strategy=_LOOSER.get(request.strategy, request.strategy))
    changes = {
        f"{loose.strategy} fits.": loose,
        f"It fits without {spell('workers_per_host')}.": replace(request, per_host=None),
        f"It fits without {spell('exclude_head')}.": replace(request, exclude_head=False),
        f"It fits without {spell('exclude_hosts')}.": replace(request, excluded=frozenset()),
        f"It fits without {spell('label_selector')}.": replace(request, selectors=((),)),
        "It fits without trainer_resources.": replace(request, aside={}),
    }
    fitting = [text for text, changed in changes.items() if plan(changed, nodes)]
    yield from fitting
    if fewer := plan(replace(request, least=request.per_host or 1), nodes):
        yield f"{spell('num_workers', fewer.size)} fits."
    for name in (name for name in request.each if not fitting and not name.startswith(_ACCELERATOR)):
        if smaller := _largest_amount(loose, nodes, name):
            yield f"{loose.strategy} fits with {amount_of(name, smaller)} for each worker."


def _largest_amount(request: Request, nodes: Sequence[Node], name: str) -> float | None:
    """In whole numbers where that will do."""
    scale = 2**30 if name == "memory" else 1
    for step in (scale, scale / 100):
        low, high = 0, math.ceil(request.each[name] / step)  # high does not fit
        while high - low > 1:
            middle = (low + high) // 2
            fits = plan(replace(request, most=request.least, each={**request.each, name: middle * step}), nodes)
            low, high = (middle, high) if fits else (low, middle)
        if low:
            return low * step
    return None
