"""Finds out whether DDP keeps a copy of the weights on every rank, and has a restarted DDP add in the same order."""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from trainwire._boot._trainwire_ddp.settings import from_environment
from trainwire._boot._trainwire_torch import expect_gradients
from trainwire.torch._progress.objects import Objects


def replicating_models(objects: Objects, world_size: int) -> list[DistributedDataParallel]:
    """Empty unless they cover all that the optimizers train. The script may have given only the models inside them."""
    if world_size == 1 or not objects.trained or objects.meshes or objects.has_optimizer_by_rank:
        return []
    if from_environment(os.environ).sync_every > 1:  # then the hosts' weights differ
        return []
    order = {weight: number for number, weight in enumerate(objects.trained)}
    found, covered = {}, set()
    for model in [value for value in gc.get_objects() if issubclass(type(value), DistributedDataParallel)]:
        trained = {id(weight) for weight in _reduced(model)} & order.keys()
        if trained and model.process_group.size() == world_size:
            found[min(map(order.__getitem__, trained))] = model
            covered |= trained
    needed = {number for number, weight in objects.trained.items() if weight.requires_grad}
    return [found[first] for first in sorted(found)] if covered >= needed else []


class GradientOrder:
    """After its first backward pass, DDP regroups its buckets in the order in which the gradients came.

    Among three ranks or more, the grouping decides the rounding of the sums. So a restart first repeats that order.
    """

    def __init__(self, model: DistributedDataParallel, known: Sequence[int]) -> None:
        self._weights = _reduced(model)
        self._seen: dict[int, None] = {}
        self._hooks: list[Any] = []
        if model.process_group.size() < 3 or model.find_unused_parameters or model.static_graph:
            return
        if len(known) == len(self._weights):
            self._seen = dict.fromkeys(known)
            self._repeat(model)
            return
        for number, weight in enumerate(self._weights):
            self._hooks.append(weight.register_post_accumulate_grad_hook(functools.partial(self._see, number)))

    @property
    def order(self) -> list[int]:
        return list(self._seen)

    def stop_watching_if_known(self) -> None:
        while self._hooks and len(self._seen) == len(self._weights):
            self._hooks.pop().remove()

    def _see(self, number: int, weight: torch.Tensor) -> None:
        self._seen.setdefault(number)

    def _repeat(self, model: DistributedDataParallel) -> None:
        if not expect_gradients(model):
            return
        for number in self._seen:
            self._weights[number].backward(torch.zeros_like(self._weights[number]))
        for weight in self._weights:
            weight.grad = None


def _reduced(model: DistributedDataParallel) -> list[torch.Tensor]:
    ignored = model.parameters_to_ignore
    return [weight for name, weight in model.module.named_parameters() if weight.requires_grad and name not in ignored]
