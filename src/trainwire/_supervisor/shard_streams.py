"""Reads each rank's share of the datasets in the driver, for workers that are not on Ray."""

from __future__ import annotations

import pickle
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from trainwire._protocol.events import NextBatches

_ENOUGH_BYTES = 4 << 20
_ENOUGH_S = 0.05
_PROTOCOL = 4  # under a later one, Ray's read-only arrays would arrive read-only


class ShardStream:
    """One rank's share of one dataset. Its calls block."""

    def __init__(self, shard: Any) -> None:
        self._shard = shard
        self._lock = threading.Lock()
        self._pass = -1
        self._batches: Iterator[Any] = iter(())

    def read(self, question: NextBatches) -> list[bytes]:
        """Empty at the end of a pass."""
        with self._lock:
            if question.pass_number < self._pass:
                raise RuntimeError(f"Off Ray, a worker can run only one loop over {question.dataset!r} at a time.")
            try:
                return self._read(question)
            except Exception as error:  # a worker without Ray could not load it
                raise RuntimeError(f"Cannot read the dataset {question.dataset!r}: {error}") from None

    def _read(self, question: NextBatches) -> list[bytes]:
        if question.pass_number > self._pass:
            self._pass = question.pass_number
            self._batches = iter(())  # ends the earlier pass first
            self._batches = iter(getattr(self._shard, question.method)(**pickle.loads(question.options)))
        packed: list[bytes] = []
        size, deadline = 0, time.monotonic() + _ENOUGH_S
        for batch in self._batches:
            packed.append(pickle.dumps(_compact(batch), _PROTOCOL))
            size += len(packed[-1])
            if size >= _ENOUGH_BYTES or time.monotonic() >= deadline:
                break
        return packed


def _compact(batch: Any) -> Any:
    """A slice of an Arrow table would be pickled with all of the table."""
    arrow = sys.modules.get("pyarrow")
    return batch.take(list(range(len(batch)))) if arrow and isinstance(batch, arrow.Table) and len(batch) else batch
