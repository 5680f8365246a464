"""The mean of a model's gradients, bucket by bucket: in two levels, or straight over DDP's group."""

from __future__ import annotations

import functools
import sys
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch.futures import Future

from . import Reduction, pytorch, recent
from .background import background
from .hops import Bucket, Exact
from .shared_memory import ALIGNMENT, HostSum

_PIECE = 4 << 20  # of a larger bucket, one piece crosses the network while the next is added

_package: Any = sys.modules[__package__]


class _Pending(NamedTuple):
    record: Reduction
    future: Future[Any]
    sums: torch.Tensor
    crossings: list[Future[Any]]  # one for each piece, on the leader


class OneLevel:
    """For a setting that was asked for where memory cannot be shared. Each rank counts as a host."""

    def __init__(self, hop: Exact, size: int) -> None:
        self.needs_shapes = hop.needs_shapes
        self._hop, self._size = hop, size

    def mean(self, bucket: Bucket, place: int, is_last: bool, ranks: int) -> Future[torch.Tensor]:
        """`ranks` is what to divide the sum by."""
        scale = (self._size if self._hop.averages(bucket.values.dtype) else 1) / ranks
        if scale != 1:
            bucket.values.mul_(scale)
        return self._hop.start(bucket, place).then(functools.partial(_values_after, bucket.values))

    def host_mean(self, bucket: Bucket, is_last: bool) -> Future[torch.Tensor]:
        return completed(bucket.values)


class TwoLevels:
    """Each host adds up in shared memory, and its leader takes that one copy across to the other hosts.

    A result lies in shared memory, from where DDP copies it. Nothing overwrites it before every rank of the host has
    begun its next backward pass.
    """

    def __init__(self, host: HostSum, hop: Exact, hosts: int, group: Any) -> None:
        """Only a leader uses its hop's group."""
        self.needs_shapes = hop.needs_shapes
        self._host, self._hop, self._hosts = host, hop, hosts
        self._count_collectives = pytorch.collective_counter(group)
        self._read_timeout = pytorch.timeout_reader(group)
        self._timeout: timedelta | None = None
        self._offset = 0
        self._pending: list[_Pending] = []
        self._failure = ""

    def mean(self, bucket: Bucket, place: int, is_last: bool, ranks: int) -> Future[torch.Tensor]:
        crosses = self._hosts > 1
        scale = (self._hosts if crosses and self._hop.averages(bucket.values.dtype) else 1) / ranks
        return self._submit(bucket, scale, is_last, crosses)

    def host_mean(self, bucket: Bucket, is_last: bool) -> Future[torch.Tensor]:
        return self._submit(bucket, 1 / len(self._host.ranks), is_last, crosses=False)

    def _submit(self, bucket: Bucket, scale: float, is_last: bool, crosses: bool) -> Future[torch.Tensor]:
        values = bucket.values
        record = Reduction(
            _package.begun + 1,
            str(values.dtype)[len("torch.") :],
            len(values),
            self._count_collectives(),
            time.time_ns(),
        )
        recent.append(record)
        _package.begun = record.number
        future: Future[torch.Tensor] = Future()
        # DDP would take an exception that was set from Python for the result. One that a callback raises is an error.
        checked = future.then(Future.wait)
        background.submit(functools.partial(self._reduce, record, future, bucket, scale, is_last, crosses))
        return checked

    def _reduce(
        self,
        record: Reduction,
        future: Future[torch.Tensor],
        bucket: Bucket,
        scale: float,
        is_last: bool,
        crosses: bool,
    ) -> None:
        pending = _Pending(record, future, bucket.values, [])
        self._pending.append(pending)
        try:
            if self._failure:
                raise RuntimeError(self._failure)
            self._follow_timeout()
            self._pending[-1] = self._add(pending, bucket, scale, crosses)
            self._offset = 0 if is_last else self._offset + -(-bucket.values.nbytes // ALIGNMENT) * ALIGNMENT
            # DDP looks at no result before the last bucket, so until then this thread is free for the next.
            if is_last or not crosses:
                self._finish(crosses)
        except Exception as error:
            self._failure = str(error)
            self._host.close()
            while self._pending:
                self._pending.pop().future.set_exception(RuntimeError(self._failure))

    def _add(self, pending: _Pending, bucket: Bucket, scale: float, crosses: bool) -> _Pending:
        values, width = bucket.values, bucket.values.element_size()
        sums = self._host.sums_at(self._offset, values)
        if not crosses or self.needs_shapes:
            pieces = [(0, values, sums)]
        else:
            step = _PIECE // width
            pieces = [(at * width, values[at : at + step], sums[at : at + step]) for at in range(0, len(values), step)]
        for skipped, own, total in pieces:
            self._host.add(own, scale, self._offset + skipped)
            if crosses and self._host.is_leader:
                pending.crossings.append(self._hop.start(Bucket(total, bucket.shapes), self._offset))
        return pending._replace(sums=sums)

    def _finish(self, crosses: bool) -> None:
        while self._pending:
            record, future, sums, crossings = self._pending[0]
            for crossing in crossings:
                crossing.wait()
            if crosses:
                self._host.await_leader()
            del self._pending[0]
            record.is_done = True
            future.set_result(sums)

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


def _values_after(values: torch.Tensor, crossing: Future[Any]) -> torch.Tensor:
    crossing.wait()
    return values
