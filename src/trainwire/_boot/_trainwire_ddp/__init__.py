"""Makes DistributedDataParallel faster: sums through shared memory within a host, and fewer bytes between hosts.

`_trainwire_hooks` loads this package by its path, as `_trainwire_ddp`, so its imports are relative. `settings`
imports no framework.

PyTorch's flight recorder does not see a sum in shared memory. A watcher reads `begun` and `recent` instead.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass


@dataclass
class Reduction:
    """One bucket of gradients. It stands for the all-reduce that DDP would have made on the default group."""

    number: int  # from 1, and the same on all ranks
    dtype: str
    numel: int
    after: int  # how many collectives the default group had begun
    time_ns: int
    is_done: bool = False


flag = ""  # of the setting in use that sends fewer bytes
begun = 0
recent: deque[Reduction] = deque(maxlen=64)
