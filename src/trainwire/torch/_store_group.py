"""How the ranks agree: through the process group's store, so that no collective is added to the script's own."""

from __future__ import annotations

import itertools
import os
import secrets
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from trainwire._agent.worker.session import own_session
from trainwire._boot._trainwire_launchers import HOSTS_VARIABLE
from trainwire._boot._trainwire_torch import default_store

T = TypeVar("T")


class StoreGroup:
    """The ranks of one `Progress`."""

    def __init__(self, serial: int | str, is_needed: bool) -> None:
        """Where nothing is kept, each rank is a group of one."""
        self.rank, self.size = 0, 1
        self._store: Any = dist.HashStore()
        self._rounds = itertools.count()
        if is_needed and dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            self._store = dist.PrefixStore(f"trainwire-progress/{_this_attempt()}/{serial}", default_store())
        elif is_needed and os.environ.get("WORLD_SIZE", "1") != "1":
            raise RuntimeError(
                "Progress: there are several ranks, so call torch.distributed.init_process_group() first."
            )

    def gather(self, own: T, kind: Any) -> list[T]:
        """Waits for every rank, as long as the process group would."""
        name = next(self._rounds)
        self._store.set(f"{name}/{self.rank}", msgspec.msgpack.encode(own))
        keys = [f"{name}/{rank}" for rank in range(self.size)]
        self._store.wait(keys)
        return [msgspec.msgpack.decode(value, type=kind) for value in self._store.multi_get(keys)]

    def decide(self, question: str, own: int) -> int:
        """The answer of whichever rank came to the question first. It waits for no peer."""
        answer = int(self._store.compare_set(question, "", str(int(own))))
        if self.count(f"{question}/asked", 1) == self.size:  # or a long run would fill the store
            self._store.delete_key(question)
            self._store.delete_key(f"{question}/asked")
        return answer

    def all_ask(self, question: str, step: int) -> bool:
        """For a question that each rank asks at every step, from a step of its own on. It waits for no peer."""
        keys = [f"{question}/from/{rank}" for rank in range(self.size)]
        self._store.compare_set(keys[self.rank], "", str(step))
        do_all = self._store.check(keys) and max(map(int, self._store.multi_get(keys))) <= step
        return bool(self.decide(f"{question}/{step}", do_all))

    def meet(self, name: str, place: str, seconds: float, is_in_vain: Callable[[], bool]) -> str:
        """Waits for all ranks to come to one place. All get the same answer: "met", "apart" or "late"."""
        outcome, began = f"{name}/outcome", time.monotonic()
        if self._store.compare_set(f"{name}/place", "", place).decode() != place:
            self._store.compare_set(outcome, "", "apart")
        elif self.count(f"{name}/came", 1) == self.size:
            self._store.compare_set(outcome, "", "met")
        while not self._store.check([outcome]):
            if (waited_s := time.monotonic() - began) > seconds:
                self.decline(name)
            elif is_in_vain():
                self._store.compare_set(outcome, "", "apart")
            else:
                time.sleep(min(0.5, 0.002 + waited_s / 10))
        return str(self._store.get(outcome).decode())

    def decline(self, name: str) -> None:
        """So that no rank waits to `meet` this one."""
        self._store.compare_set(f"{name}/outcome", "", "late")

    def count(self, name: str, more: int = 0) -> int:
        return int(self._store.add(name, more))


def _this_attempt() -> int:
    """Our store is new in each attempt. torchrun's is not, and its hosts count their restarts differently."""
    is_below_torchrun = HOSTS_VARIABLE in os.environ and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if own_session() and not is_below_torchrun:
        return 0
    number = torch.tensor(secrets.randbits(62), device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.broadcast(number, 0)
    return int(number)
