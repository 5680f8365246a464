"""What the libraries' adapters share."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from trainwire._agent.resources import memory_in_use
from trainwire._agent.worker.threads import start_thread
from trainwire.torch._progress.recovery import warn

_ABSENT = object()
_READ_EVERY_S = 300.0
_SAMPLED_ROWS = 32

_warm: set[Path] = set()
_is_training = False


class Patches(contextlib.ExitStack):
    """Attributes that are replaced until it is closed."""

    def set(self, owner: Any, name: str, value: object) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """The wrapper gets the real function first."""
        real = getattr(owner, name)

        @functools.wraps(real)
        def call_wrapper(*arguments: Any, **options: Any) -> Any:
            return wrapper(real, *arguments, **options)

        self.set(owner, name, call_wrapper)


@contextlib.contextmanager
def is_nested() -> Iterator[bool]:
    """Around a training. One inside another, such as a callback's probe, may run on only some ranks."""
    global _is_training
    was_training, _is_training = _is_training, True
    try:
        yield was_training
    finally:
        _is_training = was_training


def stay_out(obstacle: str, is_rank_zero: bool) -> None:
    if is_rank_zero:
        warn(f"trainwire cannot resume a job with {obstacle}, so a restart goes on as the job's own code has it")


def data_identity(dataset: Any) -> int:
    """Tells the folds of one dataset apart. It runs none of the dataset's own code."""
    if isinstance(dataset, torch.utils.data.Subset):
        rows: object = [int(index) for index in dataset.indices[:_SAMPLED_ROWS]]
    elif isinstance(dataset, list):
        rows = dataset[:2] + dataset[-2:]
    elif type(dataset).__module__ == "datasets.arrow_dataset":
        rows = dataset.with_format("arrow")[:2].to_pydict(), dataset.with_format("arrow")[-2:].to_pydict()
    else:
        return 0
    return zlib.crc32(ascii(rows).encode())


def keep_warm(files: Iterable[Path]) -> None:
    """Reads them now and then, so that a restart finds them in the page cache, however much data has passed since."""
    if not _warm:
        _warm.update(files)
        if _warm:
            start_thread(_read_again_and_again)


def _read_again_and_again() -> None:
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        while True:
            time.sleep(_READ_EVERY_S)
            used, most = memory_in_use()
            if sum(path.stat().st_size for path in _warm) > (most - used) / 2:
                continue
            for path in _warm:
                with path.open("rb") as file:
                    while os.sendfile(nowhere.fileno(), file.fileno(), None, 1 << 28):
                        pass
