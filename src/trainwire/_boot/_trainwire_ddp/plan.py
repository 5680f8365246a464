"""The ranks of a new DDP model agree on how to add its gradients. Either all of them change the way, or none does."""

from __future__ import annotations

import contextlib
import json
import math
import secrets
import statistics
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import pytorch
from .reduction import HOPS, OneLevel, TwoLevels, background
from .settings import DdpSettings
from .shared_memory import ALIGNMENT, HostSum, identify_host

_MIN_BUCKET = 256 << 10
_MAX_BUCKET = 25 << 20  # DDP's own
_BUCKET_OVERHEAD_S = 0.001  # of the hook and its barriers
_PROBE = 512 << 10
_said: set[str] = set()


class RankSettings(NamedTuple):
    """What each rank tells the others."""

    settings: str
    obstacle: str  # to any hook
    memory_obstacle: str
    host: str
    name: str  # for this model, on this attempt
    secret: str


class ReductionPlan(NamedTuple):
    reduction: OneLevel | TwoLevels
    settings: DdpSettings  # those that apply
    bucket_bytes: int  # 0 leaves it to DDP


@dataclass
class _GroupState:
    models: int = 0
    leaders: list[int] = field(default_factory=list)
    leaders_group: Any = None
    link: tuple[float, float] | None = None  # the seconds that an all-reduce takes at least, and its bytes per second


class _UnwillingError(Exception):
    pass


_groups: weakref.WeakKeyDictionary[Any, _GroupState] = weakref.WeakKeyDictionary()


def announce(group: Any, parameters: Sequence[torch.Tensor], settings: DdpSettings, obstacle: str) -> str:
    """Call it before a collective, and `make_plan` after that, with the key that this returns.

    So a rank learns, with no waiting, if another does not run trainwire and would not answer a collective of ours.
    """
    state = _groups.setdefault(group, _GroupState())
    state.models += 1
    name, memory_obstacle = secrets.token_hex(8), ""
    try:
        host = identify_host()
    except OSError as error:
        host, memory_obstacle = name, f"this needs Linux and its /dev/shm ({error})"
    memory_obstacle = pytorch.why_not_gloo(group, parameters) or memory_obstacle
    member = RankSettings(repr(settings), obstacle, memory_obstacle, host, name, secrets.token_hex(16))
    key, store = f"trainwire-ddp/{state.models}", pytorch.store_of(group)
    store.set(f"{key}/{group.rank()}", json.dumps(member))
    store.check([f"{key}/{group.rank()}"])  # `set` does not wait for the store
    return key


def make_plan(model: Any, key: str, parameters: Sequence[torch.Tensor], settings: DdpSettings) -> ReductionPlan | None:
    """`parameters` are those whose gradients are dense."""
    group = model.process_group
    store, keys = pytorch.store_of(group), [f"{key}/{rank}" for rank in range(group.size())]
    members = [RankSettings(*json.loads(text)) for text in store.multi_get(keys)] if store.check(keys) else []
    if {member.settings for member in members} != {repr(settings)}:
        obstacle = "the ranks do not all have the same settings for it"
    elif not any(parameter.numel() for parameter in parameters):
        obstacle = "all gradients are sparse"
    else:
        obstacle = next((member.obstacle for member in members if member.obstacle), "")
    if obstacle:
        step_aside(obstacle, settings.flag)
        return None

    hosts: dict[str, list[int]] = {}
    for rank, member in enumerate(members):
        hosts.setdefault(member.host, []).append(rank)
    if settings.flag and len(hosts) == 1:
        step_aside("all workers are on one host", settings.flag, keeps_shared_memory=True)
        settings = replace(settings, compress="none", sync_every=1)
    if settings.shares_memory:
        try:
            return _two_levels(model, members, list(hosts.values()), parameters, settings)
        except _UnwillingError as error:
            step_aside(str(error))
    return ReductionPlan(OneLevel(HOPS[settings.compress](group), group.size()), settings, 0) if settings.flag else None


def _two_levels(
    model: Any,
    members: list[RankSettings],
    hosts: list[list[int]],
    parameters: Sequence[torch.Tensor],
    settings: DdpSettings,
) -> ReductionPlan:
    if obstacle := next((member.memory_obstacle for member in members if member.memory_obstacle), ""):
        raise _UnwillingError(obstacle)
    if len(hosts) == len(members):
        raise _UnwillingError("no two workers share a host")

    group = model.process_group
    size = sum(parameter.nbytes for parameter in parameters)
    neighbours = next(ranks for ranks in hosts if group.rank() in ranks)
    leader = members[neighbours[0]]
    aligned = (size // ALIGNMENT + len(parameters) + 1) * ALIGNMENT  # each parameter may have a bucket to itself
    host = HostSum(neighbours, group.rank(), aligned, leader.name, leader.secret.encode())
    state, leaders = _groups[group], [ranks[0] for ranks in hosts]

    def connect_leaders() -> None:
        if host.is_leader:
            state.leaders_group = pytorch.make_private_group(group, leaders, members[0].name)
            state.link = _measure(state.leaders_group) if len(hosts) == 2 else None

    with contextlib.ExitStack() as on_failure:
        on_failure.callback(host.close)
        _on_all_ranks(group, background.start, host.listen)
        _on_all_ranks(group, host.connect)
        _on_all_ranks(group, host.share)
        if len(hosts) > 1 and state.leaders != leaders:
            _on_all_ranks(group, connect_leaders)
            state.leaders = leaders
        on_failure.pop_all()

    hop = HOPS[settings.compress](state.leaders_group if len(hosts) > 1 else None)
    if len(hosts) == 1 or settings.sync_every > 1:
        bucket_bytes = _MAX_BUCKET  # a small first bucket costs more barriers, and there is no network to start early
    elif len(hosts) == 2 and not hop.needs_shapes:
        chosen = torch.tensor([choose_bucket_bytes(size, *state.link) if state.link else 0], device="cpu")
        dist.broadcast(chosen, 0, group)
        bucket_bytes = int(chosen)
    else:  # the result depends on where the buckets end, so a timing must not decide that
        bucket_bytes = 0
    return ReductionPlan(TwoLevels(host, hop, len(hosts), model), settings, bucket_bytes)


def choose_bucket_bytes(model_bytes: int, latency_s: float, bytes_per_s: float) -> int:
    """Each bucket has a fixed cost, and one bucket's transfer overlaps with nothing. This makes their sum least."""
    best = math.sqrt(model_bytes * bytes_per_s * (latency_s + _BUCKET_OVERHEAD_S))
    return int(min(max(best, _MIN_BUCKET), _MAX_BUCKET))


def _measure(leaders_group: Any) -> tuple[float, float]:
    def seconds_for(size: int) -> float:
        values = torch.zeros(size, dtype=torch.uint8, device="cpu")
        started = time.perf_counter()
        leaders_group.allreduce([values]).wait()
        return time.perf_counter() - started

    return statistics.median(seconds_for(8) for _ in range(3)), _PROBE / seconds_for(_PROBE)


def _on_all_ranks(group: Any, *steps: Callable[[], None]) -> None:
    """If a step fails on any rank, all raise, with the first one's reason."""
    reason = b""
    try:
        for step in steps:
            step()
    except Exception as error:
        reason = f"on rank {group.rank()}, {str(error).strip() or repr(error)}".splitlines()[0].encode()[:500]
    first = torch.tensor([group.rank() if reason else group.size()], device="cpu")
    dist.all_reduce(first, dist.ReduceOp.MIN, group)
    if int(first) < group.size():
        text = torch.tensor(list(reason.ljust(500)), dtype=torch.uint8, device="cpu")
        dist.broadcast(text, int(first), group)
        raise _UnwillingError(bytes(text.tolist()).decode(errors="replace").rstrip(". "))


def step_aside(reason: str, flag: str = "", keeps_shared_memory: bool = False) -> None:
    """Says once why DDP is left as it is. `flag` is a setting that was asked for, and is not applied either."""
    if not flag:
        what = "gradients are not added in shared memory"
    elif keeps_shared_memory:
        what = f"{flag} is not applied"
    else:
        what = f"gradients are not added in shared memory, and {flag} is not applied"
    line = f"trainwire: {what}: {reason}."
    if line not in _said and dist.is_initialized() and dist.get_rank() == 0:
        _said.add(line)
        print(line, file=sys.stderr, flush=True)
