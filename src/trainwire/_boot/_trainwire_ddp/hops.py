"""The hop between hosts: an exact all-reduce, or one of PyTorch's hooks that compress."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.futures import Future

_POWERSGD_RANK = 4
_POWERSGD_EXACT_STEPS = 10  # the first gradients are the least alike, and DDP rebuilds its buckets after one or two


@dataclass
class GradientBucket:
    """Gradients that lie one after another. PyTorch's hooks take it for one of DDP's own."""

    values: torch.Tensor
    shapes: Sequence[torch.Size] = ()

    def buffer(self) -> torch.Tensor:
        return self.values

    def gradients(self) -> list[torch.Tensor]:
        """As matrices."""
        shapes = [shape for shape in self.shapes if shape.numel()]
        parts = self.values.split([shape.numel() for shape in shapes])
        return [parts[index].view(shape[0] if shape else 1, -1) for index, shape in enumerate(shapes)]

    def index(self) -> int:
        return 0  # each bucket has a state of its own

    def is_last(self) -> bool:
        return False  # steps are counted here


class Exact:
    """Every rank of `group` starts the same buckets in the same order. A bucket's result takes its values' place."""

    needs_shapes = False

    def __init__(self, group: Any) -> None:
        self.group = group

    def averages(self, dtype: torch.dtype) -> bool:
        """Whether the result is the mean over the group, rather than the sum."""
        return False

    def start(self, bucket: GradientBucket, place: int) -> Future[Any]:
        """`place` tells a step's buckets apart."""
        future: Future[Any] = self.group.allreduce([bucket.values]).get_future()
        return future


class Fp16(Exact):
    def averages(self, dtype: torch.dtype) -> bool:
        return dtype.itemsize > 2  # the others are as small already

    def start(self, bucket: GradientBucket, place: int) -> Future[Any]:
        if not self.averages(bucket.values.dtype):
            return super().start(bucket, place)
        return default_hooks.fp16_compress_hook(self.group, bucket)  # type: ignore[arg-type]


class PowerSgd(Exact):
    needs_shapes = True

    def __init__(self, group: Any) -> None:
        super().__init__(group)
        self._states: dict[tuple[object, ...], powerSGD_hook.PowerSGDState] = {}

    def averages(self, dtype: torch.dtype) -> bool:
        return True

    def start(self, bucket: GradientBucket, place: int) -> Future[Any]:
        key = (place, bucket.values.dtype, *bucket.shapes)
        if key not in self._states:
            self._states[key] = self._new_state(bucket)
        state = self._states[key]
        future = powerSGD_hook.powerSGD_hook(state, bucket)  # type: ignore[arg-type]
        # Its callbacks start further collectives. With two buckets under way, ranks could start them in other orders.
        future.wait()
        state.iter += 1
        # One overflow, which a loss scaler provokes on purpose, would stay in the fed-back error for ever.
        if state.error_dict and not math.isfinite(bucket.values.sum(dtype=torch.float32)):
            self._states[key] = self._new_state(bucket)
            self._states[key].iter = state.iter
        return future

    def _new_state(self, bucket: GradientBucket) -> powerSGD_hook.PowerSGDState:
        """With its first factors drawn: the hook would reseed the generators that the user's code draws from."""
        state = powerSGD_hook.PowerSGDState(
            self.group, _POWERSGD_RANK, _POWERSGD_EXACT_STEPS, orthogonalization_epsilon=1e-6
        )
        rows = columns = 0
        for height, width in (matrix.shape for matrix in bucket.gradients()):
            if (height + width) * _POWERSGD_RANK * state.min_compression_rate < height * width:
                rows, columns = rows + height, columns + width
        drawn = torch.randn(columns * _POWERSGD_RANK, generator=torch.Generator().manual_seed(0), device="cpu")
        state.p_memory_dict[0] = bucket.values.new_empty(rows * _POWERSGD_RANK)
        state.q_memory_dict[0] = drawn.to(bucket.values)
        return state


HOPS = {"none": Exact, "fp16": Fp16, "powersgd": PowerSgd}
