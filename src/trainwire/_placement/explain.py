"""Words for a placement, and for a request that has none."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainwire._config.flags import spell
from trainwire._config.scaling import SMALLEST_AMOUNT
from trainwire._net.explain.words import Names, count, listing, ranks
from trainwire._placement.model import Node, Plan, Request, Resources, room_for
from trainwire._placement.plan import if_idle, plan

_LOOSER = {"STRICT_SPREAD": "SPREAD", "STRICT_PACK": "PACK"}
_ACCELERATOR = "accelerator_type:"
_MAX_HOSTS_SHOWN = 6


def amount_of(name: str, amount: float) -> str:
    if name.startswith(_ACCELERATOR):
        return f"a {name.removeprefix(_ACCELERATOR)} accelerator"
    return f"{amount / 2**30:.3g} GiB of memory" if name == "memory" else f"{round(amount, 4):g} {name}"


def amounts(resources: Resources, times: int = 1) -> str:
    return " and ".join(amount_of(name, amount * times) for name, amount in resources.items())


def ranks_by_node(found: Plan) -> dict[str, range]:
    spans, first = {}, 0
    for node, workers in found.workers.items():
        spans[node] = range(first, first := first + workers)
    return spans


def describe(found: Plan, nodes: Sequence[Node]) -> str:
    names, spans = Names(nodes), ranks_by_node(found)
    parts = [f"{ranks(spans[node.id])} on {names[index]}" for index, node in enumerate(nodes) if node.id in spans]
    hidden = len(parts) - _MAX_HOSTS_SHOWN
    return ", ".join(parts if hidden < 2 else [*parts[:_MAX_HOSTS_SHOWN], f"the rest on {hidden} more hosts"])


def note_idle_hosts(request: Request, found: Plan, nodes: Sequence[Node]) -> str:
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
