"""One device's part in a round of the check. All numbers are small and whole, so every result is exact."""

from __future__ import annotations

import itertools
import math
import os
import socket
import time
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from msgspec.structs import replace

from trainwire._boot._trainwire_hooks import pin_frameworks
from trainwire._boot._trainwire_nccl import open_log
from trainwire._boot._trainwire_torch import PEER_ERRORS, connect_store
from trainwire._net.check.rounds import GROUP_LIMITS_S
from trainwire._net.messages import JoinGroup, RankProgress
from trainwire._net.ports import obey_rules
from trainwire._net.report import DeviceResult

_SMALLEST_BYTES = 1 << 16
_LARGEST_BYTES = {"cpu": 1 << 24, "cuda": 1 << 28}
_LONG_ENOUGH_S = 0.05
_REPEATS = 5
_REPEAT_FOR_S = 1.0
_MAX_ERROR = 2000


class _WrongResultError(Exception):
    pass


def check_rank(
    backend: str, gpu: int | None, rank: int, group: JoinGroup, listener: socket.socket | None
) -> Iterator[RankProgress]:
    progress, log = RankProgress(), None
    try:
        obey_rules()
        pin_frameworks()
        torch.set_num_threads(1)
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        if gpu is not None:
            torch.cuda.set_device(device)
        yield (progress := RankProgress(_multiply(device)))

        log = open_log(os.environ) if backend == "nccl" else None
        timeout_s = 2 * GROUP_LIMITS_S[backend]  # the leader gives up first
        store = connect_store(group.store_ip, group.store_port, listener.detach() if listener else None, timeout_s)
        timeout = timedelta(seconds=timeout_s)
        dist.init_process_group(backend, store=store, rank=rank, world_size=group.size, timeout=timeout)
        size, seconds = _time_all_reduce(device, store)
        progress = replace(progress, bytes=size, seconds=seconds)
    except _WrongResultError as error:
        progress = replace(progress, error=str(error), is_wrong=True)
    except Exception as error:
        text = f"{type(error).__name__}: {error}"[:_MAX_ERROR]
        progress = replace(progress, error=text, blames_peer=bool(PEER_ERRORS.search(text)))
    yield replace(progress, network=log.read().network if log else "")


def _multiply(device: torch.device) -> DeviceResult:
    """The CPU verifies the product by multiplying both sides with a vector, which costs far less."""
    side, kind = (4096, torch.float16) if device.type == "cuda" else (256, torch.float32)
    left, right = torch.randint(-1, 2, (2, side, side), dtype=torch.int8)
    vector = torch.randint(1, 4, (side,), dtype=torch.float32)
    expected = left.float() @ (right.float() @ vector)
    left, right = left.to(device, kind), right.to(device, kind)
    first, fastest = left @ right, math.inf
    is_right = torch.equal(first.cpu().float() @ vector, expected)
    for _ in range(4 * _REPEATS):
        began = _now(device)
        product = left @ right
        fastest = min(fastest, _now(device) - began)
        is_right = is_right and torch.equal(product, first)
    if not is_right:
        raise _WrongResultError(f"a matrix product on {device} came out wrong")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return DeviceResult(name, round(2 * side**3 / fastest / 1e9, 1))


def _time_all_reduce(device: torch.device, store: dist.Store) -> tuple[int, float]:
    """Returns a size in bytes, large enough to time on this network, and the best time for it."""
    steps = itertools.count()

    def as_rank_0_says(answer: bool) -> bool:
        key = f"check/{next(steps)}"
        if dist.get_rank() == 0:
            store.set(key, str(answer))
        return store.get(key) == b"True"

    size = _SMALLEST_BYTES
    _all_reduce(device, size)  # the first one connects the ranks
    while as_rank_0_says(min(_all_reduce(device, size) for _ in range(2)) < _LONG_ENOUGH_S):
        size *= 4
        if size == _LARGEST_BYTES[device.type]:
            break
    times = [_all_reduce(device, size)]
    while as_rank_0_says(len(times) < _REPEATS and sum(times) < _REPEAT_FOR_S):
        times.append(_all_reduce(device, size))
    return size, min(times)


def _all_reduce(device: torch.device, size: int) -> float:
    ranks = dist.get_world_size()
    pattern = (torch.arange(size // 4, dtype=torch.int32, device=device) % 61).float()
    numbers = pattern + (1 + dist.get_rank() % 7)
    dist.all_reduce(torch.zeros(1, device=device))  # so that all ranks begin together
    began = _now(device)
    dist.all_reduce(numbers)
    seconds = _now(device) - began
    expected = pattern * ranks + sum(1 + rank % 7 for rank in range(ranks))
    if not torch.equal(numbers, expected):
        wrong = int((numbers != expected).sum())
        raise _WrongResultError(f"{wrong:,} of the {len(numbers):,} sums of an all-reduce came out wrong")
    return seconds


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
