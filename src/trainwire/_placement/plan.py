"""Decides how many workers each node gets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainwire._placement.model import Node, Plan, Request, Selector, room_for


def plan(request: Request, nodes: Sequence[Node], keep: Mapping[str, int] | None = None) -> Plan | None:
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


def _plan_workers(request: Request, nodes: Sequence[Node], keep: Mapping[str, int]) -> Plan | None:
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
            return Plan({node.id: load * unit for node, load in zip(nodes, loads, strict=True) if load})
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
