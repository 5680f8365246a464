"""Hosts train apart for some steps, and an outer optimizer then brings them together.

The method is DiLoCo's (Douillard and others, 2023): the mean of how far the hosts have moved is a gradient for SGD with
Nesterov momentum. A skipped optimizer step on one host must not leave the others waiting, so the backward
passes are what is counted.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import pytorch

OUTER_RATE = 0.7
OUTER_MOMENTUM = 0.9

Mean = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]  # over all ranks; it may overwrite its argument

_due: weakref.WeakKeyDictionary[LocalSteps, None] = weakref.WeakKeyDictionary()  # a set in the same order on all ranks


class LocalSteps:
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
