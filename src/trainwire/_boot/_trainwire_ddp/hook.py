"""The communication hook of one DDP model, and the steps that hosts take apart under `--sync-every`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import pytorch
from .plan import step_aside
from .reduction import Exact, GradientBucket, OneLevel, TwoLevels, await_all, completed
from .settings import DdpSettings

OUTER_RATE = 0.7
OUTER_MOMENTUM = 0.9

Mean = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]  # over all ranks; it may overwrite its argument

_due: weakref.WeakKeyDictionary[LocalSteps, None] = weakref.WeakKeyDictionary()  # a set in the same order on all ranks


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


def _mean_of_all(reduction: OneLevel | TwoLevels, size: int) -> Mean:
    def mean(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        last = len(tensors) - 1
        futures = [
            reduction.mean(GradientBucket(tensor), index, index == last, size) for index, tensor in enumerate(tensors)
        ]
        return await_all(futures)

    return mean


class LocalSteps:
    """Hosts train apart for some steps, and an outer optimizer then brings them together.

    The method is DiLoCo's (Douillard and others, 2023): the mean of how far the hosts have moved is a gradient for SGD
    with Nesterov momentum. A skipped optimizer step on one host must not leave the others waiting, so the backward
    passes are what is counted.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], every: int, mean: Mean) -> None:
        self._parameters, self._every, self._mean = parameters, every, mean
        self._steps = 0
        self._unstepped: set[int] = set()
        self._agreed: list[torch.Tensor] = []  # the weights after the last outer step, one flat tensor a dtype
        self._momenta: list[torch.Tensor] = []
        _watch_optimizers()

    def count_backward(self) -> None:
        """Call it from the hook, for the last bucket."""
        self._steps += 1
        if self._steps >= self._every:
            pytorch.call_after_backward(self._after_backward)

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._unstepped -= {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if not self._unstepped:
            self._outer_step()

    def _after_backward(self) -> None:
        if self in _due:  # the weights are changed by hand, or no optimizer holds them all
            self._outer_step()
        elif self._all_gradients_are_finite():  # otherwise a loss scaler skips the step, on some hosts only
            self._unstepped = {id(parameter) for parameter in self._parameters}
            _due[self] = None

    def _all_gradients_are_finite(self) -> bool:
        gradients = [one.grad for one in self._parameters if one.grad is not None]
        has_overflow = not all(bool(gradient.isfinite().all()) for gradient in gradients)
        overflows = torch.tensor([int(has_overflow)], device=self._parameters[0].device)
        dist.all_reduce(overflows)
        return not overflows.item()

    @torch.no_grad()
    def _outer_step(self) -> None:
        del _due[self]
        self._steps = 0
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for parameter in self._parameters:
            if parameter.numel():
                real = torch.view_as_real(parameter.data) if parameter.is_complex() else parameter.data
                by_dtype.setdefault(real.dtype, []).append(real)
        groups = list(by_dtype.values())
        weights = [torch.cat([one.reshape(-1) for one in group]) for group in groups]
        if self._agreed:
            moves = self._mean([own.sub_(self._agreed[index]) for index, own in enumerate(weights)])
            for index, move in enumerate(moves):
                momentum = self._momenta[index].mul_(OUTER_MOMENTUM).add_(move)
                self._agreed[index].add_(move, alpha=OUTER_RATE).add_(momentum, alpha=OUTER_RATE * OUTER_MOMENTUM)
        else:  # hosts that resumed from their own checkpoints have no common start yet
            self._agreed = [mean.clone() for mean in self._mean(weights)]
            self._momenta = [torch.zeros_like(agreed) for agreed in self._agreed]
        for index, group in enumerate(groups):
            parts = self._agreed[index].split([one.numel() for one in group])
            for position, one in enumerate(group):
                one.copy_(parts[position].view_as(one))


@functools.lru_cache(maxsize=None)  # noqa: UP033 - Python 3.8 has no functools.cache
def _watch_optimizers() -> None:
    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for steps in list(_due):
            steps.note_step(optimizer)

    register_optimizer_step_post_hook(torch.compiler.disable(after_step))
