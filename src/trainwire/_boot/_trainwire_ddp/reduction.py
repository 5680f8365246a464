"""The mean of a model's gradients, bucket by bucket: in two levels, or straight over DDP's group.

The hop between hosts is an exact all-reduce, or one of PyTorch's hooks that compress.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import functools
import math
import queue
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.futures import Future

from . import Reduction, pytorch, recent
from .shared_memory import ALIGNMENT, HostSum

_PIECE = 4 << 20  # of a larger bucket, one piece crosses the network while the next is added
_package: Any = sys.modules[__package__]
_REST_S = 1.0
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


# The mean in one level or in two.


@dataclass
class _BucketReduction:
    bucket: GradientBucket
    scale: float
    is_last: bool
    crosses: bool  # to the other hosts
    record: Reduction
    future: Future[Any] = field(default_factory=Future)
    sums: torch.Tensor | None = None
    crossings: list[Future[Any]] = field(default_factory=list)  # one for each piece, on the leader


class OneLevel:
    """For a setting that was asked for where memory cannot be shared. Each rank counts as a host."""

    def __init__(self, hop: Exact, size: int) -> None:
        self.needs_shapes = hop.needs_shapes
        self._hop, self._size = hop, size

    def mean(self, bucket: GradientBucket, place: int, is_last: bool, ranks: int) -> Future[torch.Tensor]:
        """`ranks` is what to divide the sum by."""
        scale = (self._size if self._hop.averages(bucket.values.dtype) else 1) / ranks
        if scale != 1:
            bucket.values.mul_(scale)
        return self._hop.start(bucket, place).then(functools.partial(_values_after, bucket.values))

    def host_mean(self, bucket: GradientBucket, place: int, is_last: bool) -> Future[torch.Tensor]:
        return completed(bucket.values)


class TwoLevels:
    """Each host adds up in shared memory, and its leader takes that one copy across to the other hosts.

    A result lies in shared memory, from where DDP copies it. Nothing overwrites it before every rank of the host has
    begun its next backward pass.
    """

    def __init__(self, host: HostSum, hop: Exact, hosts: int, model: Any) -> None:
        """Only a leader uses its hop's group."""
        self.needs_shapes = hop.needs_shapes
        self._host, self._hop, self._hosts = host, hop, hosts
        self._count_collectives = pytorch.collective_counter(model.process_group)
        self._read_timeout = pytorch.timeout_reader(model.process_group)
        # Where ranks may skip parameters, one may still need a peer's help with the rest of its backward pass.
        self._may_block = not model.find_unused_parameters
        self._timeout: timedelta | None = None
        self._offset = 0
        self._pending: list[_BucketReduction] = []
        self._failure = ""

    def mean(self, bucket: GradientBucket, place: int, is_last: bool, ranks: int) -> Future[torch.Tensor]:
        crosses = self._hosts > 1
        scale = (self._hosts if crosses and self._hop.averages(bucket.values.dtype) else 1) / ranks
        return self._start(_BucketReduction(bucket, scale, is_last, crosses, self._record(bucket.values)), place)

    def host_mean(self, bucket: GradientBucket, place: int, is_last: bool) -> Future[torch.Tensor]:
        return self._start(
            _BucketReduction(bucket, 1 / len(self._host.ranks), is_last, False, self._record(bucket.values)), place
        )

    def _record(self, values: torch.Tensor) -> Reduction:
        dtype = str(values.dtype).rpartition(".")[2]
        record = Reduction(_package.begun + 1, dtype, values.numel(), self._count_collectives(), time.time_ns())
        recent.append(record)
        _package.begun = record.number
        return record

    def _start(self, job: _BucketReduction, place: int) -> Future[torch.Tensor]:
        # A step's only bucket has nothing to overlap with, and waking another thread is slow where cores are full.
        if place == 0 and job.is_last and not job.crosses and self._may_block:
            self._reduce(job)
            return job.future
        # DDP would take an exception that was set from Python for the result. One that a callback raises is an error.
        checked = job.future.then(Future.wait)
        background.submit(functools.partial(self._reduce_in_background, job))
        return checked

    def _reduce_in_background(self, job: _BucketReduction) -> None:
        try:
            self._reduce(job)
        except Exception as error:
            while self._pending:
                self._pending.pop().future.set_exception(RuntimeError(str(error)))

    def _reduce(self, job: _BucketReduction) -> None:
        self._pending.append(job)
        if self._failure:
            raise RuntimeError(self._failure)
        try:
            self._follow_timeout()
            self._add(job)
            # DDP looks at no result before the last bucket, so until then this thread is free for the next.
            if job.is_last or not job.crosses:
                self._finish()
        except BaseException as error:
            self._failure = str(error) or repr(error)
            self._host.close()
            raise

    def _add(self, job: _BucketReduction) -> None:
        values, width = job.bucket.values, job.bucket.values.element_size()
        job.sums = self._host.sums_at(self._offset, values)
        if not job.crosses:
            self._host.add(values, job.scale, self._offset)
        else:
            step = len(values) if self.needs_shapes else _PIECE // width
            for start in range(0, len(values), step):
                self._host.add(values[start : start + step], job.scale, self._offset + start * width)
                if self._host.is_leader:
                    piece = GradientBucket(job.sums[start : start + step], job.bucket.shapes)
                    job.crossings.append(self._hop.start(piece, self._offset))
        self._offset = 0 if job.is_last else self._offset + math.ceil(values.nbytes / ALIGNMENT) * ALIGNMENT

    def _finish(self) -> None:
        while self._pending:
            job = self._pending[0]
            for crossing in job.crossings:
                crossing.wait()
            if job.crosses:
                self._host.await_leader()
            del self._pending[0]
            job.record.is_done = True
            job.future.set_result(job.sums)

    def _follow_timeout(self) -> None:
        """A script may change its group's, as after a first step that compiles."""
        if (timeout := self._read_timeout()) != self._timeout:
            self._timeout = timeout
            self._host.set_timeout(timeout.total_seconds())
            if self._hop.group:
                pytorch.set_timeout(self._hop.group, timeout)


def completed(values: torch.Tensor) -> Future[torch.Tensor]:
    # A future that holds a GPU's tensor must know the device, to order the streams.
    future: Future[torch.Tensor] = Future(devices=[values.device] if values.is_cuda else None)
    future.set_result(values)
    return future


def await_all(futures: list[Future[torch.Tensor]]) -> list[torch.Tensor]:
    # Straight into C, so that a watcher finds this frame innermost.
    return list(map(pytorch.wait_for_future, futures))


def _values_after(values: torch.Tensor, crossing: Future[Any]) -> torch.Tensor:
    crossing.wait()
    return values


# The one thread that adds gradients while the backward pass goes on.


class Background:
    """Runs jobs in the order given. `threading.enumerate()` does not list it, so no script waits for it to end."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._is_started = False
        self._submitted = self._finished = 0

    def start(self) -> None:
        if not self._is_started:
            _thread.start_new_thread(self._run, ())
            self._is_started = True

    def submit(self, job: Callable[[], None]) -> None:
        """The job must not raise."""
        self._submitted += 1
        self._jobs.put(job)

    def come_to_rest(self) -> None:
        """At exit, Python ends a thread that asks for the GIL, and inside PyTorch that aborts the process."""
        deadline = time.monotonic() + _REST_S
        while self._finished < self._submitted and time.monotonic() < deadline:
            time.sleep(0.001)

    def _run(self) -> None:
        with contextlib.suppress(OSError), open("/proc/thread-self/comm", "w") as name:
            name.write("gloo_trainwire")  # a watcher counts such a thread's time as communication
        torch.set_grad_enabled(False)
        # A second team of OpenMP threads would fight the backward pass for its cores. PyTorch sets a thread's number
        # when first asked for it, and its own setter would change that of other threads too.
        torch.get_num_threads()
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
        while True:
            self._jobs.get()()
            self._finished += 1


background = Background()
