"""Where a script is in its loops."""

from __future__ import annotations

from typing import NamedTuple


class Position(NamedTuple):
    """Just before a step."""

    step: int = 0  # how many came before it, in all loops
    loop: int = 0  # which of the script's outermost loops
    epoch: int = 0
    part: int = 0  # which of the epoch's loops
    item: int = 0  # which batch or step of that loop
    samples: int = 0  # how many all ranks together have taken in this pass
    samples_after: int = 0  # the same, with this step's
    is_resized: bool = False  # the number of workers or the batch size has changed in this pass
    batch_size: int = 0  # of one rank. Here and below, 0 is unknown.
    dataset_size: int = 0
    is_over: bool = False  # the pass has no more batches

    @property
    def inner_loop(self) -> tuple[int, int, int]:
        return self.loop, self.epoch, self.part
