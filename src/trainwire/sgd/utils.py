"""`ray.util.sgd.utils`: what operators keep their statistics with."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

__all__ = [
    "BATCH_COUNT",
    "BATCH_SIZE",
    "NUM_SAMPLES",
    "AverageMeter",
    "AverageMeterCollection",
    "TimerCollection",
    "override",
]

BATCH_COUNT = "batch_count"
"""The key of the number of batches, in a summary."""
NUM_SAMPLES = "num_samples"
"""The key of the number of samples, in a batch's metrics and in a summary."""
BATCH_SIZE = "*batch_size"
"""The key in `config` of a batch size that is divided among the workers."""

_TIMES_KEPT = 10
_Method = TypeVar("_Method", bound=Callable[..., Any])


class AverageMeter:
    """A weighted mean, `avg`, and the latest value, `val`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forgets all values."""
        self.val: Any = 0
        self.sum: Any = 0
        self.count = 0

    def update(self, val: Any, n: int = 1) -> None:
        """Adds `val` with the weight `n`."""
        self.val, self.sum, self.count = val, self.sum + n * val, self.count + n

    @property
    def avg(self) -> Any:
        """The weighted mean, or 0 before the first value."""
        return self.sum / self.count if self.count else 0


class AverageMeterCollection:
    """An AverageMeter for each metric of a batch."""

    def __init__(self) -> None:
        self.n = 0
        self._batches = 0
        self._meters: defaultdict[str, AverageMeter] = defaultdict(AverageMeter)

    def update(self, metrics: Mapping[str, Any], n: int = 1) -> None:
        """Adds the metrics of one batch of `n` samples."""
        self.n += n
        self._batches += 1
        for name in metrics:
            self._meters[name].update(metrics[name], n)

    def summary(self) -> dict[str, Any]:
        """The counts of batches and samples, and each metric's mean and `last_` value."""
        summary = {BATCH_COUNT: self._batches, NUM_SAMPLES: self.n}
        for name, meter in self._meters.items():
            summary |= {f"{name}": meter.avg, f"last_{name}": meter.val}
        return summary


class TimerCollection:
    """Times named sections of code, and keeps the last ten times of each."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMES_KEPT))

    @contextlib.contextmanager
    def record(self, key: str) -> Iterator[None]:
        """Times a `with` block under the name `key`."""
        start = time.perf_counter()
        yield
        self._seconds[key].append(time.perf_counter() - start)

    def reset(self) -> None:
        """Forgets all times."""
        self._seconds.clear()

    def stats(self, mean: bool = True, last: bool = False) -> dict[str, float]:
        """Returns each section's mean or last time, as `mean_KEY_s` and `last_KEY_s`."""
        means = {f"mean_{key}_s": statistics.fmean(times) for key, times in self._seconds.items() if mean}
        return means | {f"last_{key}_s": times[-1] for key, times in self._seconds.items() if last}


def override(interface_class: type) -> Callable[[_Method], _Method]:
    """A decorator that checks that the method replaces one of `interface_class`."""

    def check(method: _Method) -> _Method:
        if not hasattr(interface_class, method.__name__):
            raise TypeError(f"{interface_class.__name__} has no method {method.__name__} to override.")
        return method

    return check
