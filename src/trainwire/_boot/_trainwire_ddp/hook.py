"""The communication hook of one DDP model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.futures import Future

from . import pytorch
from .hops import Exact, GradientBucket
from .local_steps import LocalSteps
from .plan import step_aside
from .reduction import OneLevel, TwoLevels, await_all, completed
from .settings import DdpSettings


class Hook:
    """DDP takes one hook, for good. So this one passes the buckets on to a hook that the user registers later."""

    def __init__(
        self, model: Any, parameters: Sequence[torch.Tensor], reduction: OneLevel | TwoLevels, settings: DdpSettings
    ) -> None:
        """`parameters` are those whose gradients are dense."""
        self.users_hook: Callable[[Any], Future[torch.Tensor]] | None = None
        self.count_active_ranks: Callable[[], int] | None = None  # set by `join`, if it divides by that number
        self._model = weakref.ref(model)  # it owns the reducer, which owns this
        self._group = weakref.ref(model.process_group)
        self._settings = settings
        self._reduction: OneLevel | TwoLevels | None = reduction
        # Buckets are counted in bytes: with a static graph, those of the first step all claim to be the first.
        self._bytes = sum(parameter.nbytes for parameter in parameters)
        self._bytes_seen = 0
        self._local_steps = None
        if settings.sync_every > 1:
            mean = _mean_of_all(reduction, model.process_group.size())
            self._local_steps = LocalSteps(parameters, settings.sync_every, mean)

    def give_way(self, users_hook: Callable[[Any], Future[torch.Tensor]]) -> None:
        self.users_hook, self._reduction, self._local_steps = users_hook, None, None
        step_aside("the script has a communication hook of its own", self._settings.flag)

    def reduce(self, bucket: Any) -> Future[torch.Tensor]:
        if self.users_hook:
            return self.users_hook(bucket)
        model: Any = self._model()
        values, group = bucket.buffer().detach(), model.process_group
        ranks = self.count_active_ranks() if self.count_active_ranks else group.size()
        if values.is_sparse or group is not self._group() or not self._reduction:
            return OneLevel(Exact(group), group.size()).mean(GradientBucket(values), 0, False, ranks)
        if not values.numel():
            return completed(values)

        place = self._bytes_seen
        self._bytes_seen = (place + values.nbytes) % self._bytes
        is_last = self._bytes_seen == 0
        ours = GradientBucket(values, [one.shape for one in bucket.gradients()] if self._reduction.needs_shapes else ())
        if self._local_steps and pytorch.is_in_join(model):
            self._local_steps = None
            step_aside("a rank that has joined takes no more steps", self._settings.flag, keeps_shared_memory=True)
        if not self._local_steps:
            return self._reduction.mean(ours, place, is_last, ranks)
        if is_last:
            self._local_steps.count_backward()
        return self._reduction.host_mean(ours, place, is_last)


def _mean_of_all(reduction: OneLevel | TwoLevels, size: int) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
    def mean(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        last = len(tensors) - 1
        futures = [
            reduction.mean(GradientBucket(tensor), index, index == last, size) for index, tensor in enumerate(tensors)
        ]
        return await_all(futures)

    return mean
