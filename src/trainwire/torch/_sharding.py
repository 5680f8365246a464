"""Makes a DataLoader that gives one rank its share of what the user's loader gives."""

from __future__ import annotations

import copy
import functools
import warnings
from collections import Counter
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

from trainwire.torch._process_group import first_claim
from trainwire.torch._samplers import ReshufflingSampler, SharedSampler, is_distributed, parts_of

_KEPT_SETTINGS = (
    "collate_fn",
    "generator",
    "in_order",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)

# Some scripts make their loader anew in each epoch. It goes on from the epoch that its like had reached.
_next_epochs: dict[str, int] = {}
_loaders_made: Counter[str] = Counter()


def shard(loader: DataLoader[Any], rank: int, world_size: int) -> DataLoader[Any]:
    # A library's wrapper around a DataLoader may show only some of its attributes.
    sampler: Any = getattr(loader, "sampler", None)
    batch_sampler: Any = getattr(loader, "batch_sampler", None)
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        return loader
    if is_distributed(sampler) or is_distributed(batch_sampler):
        for part in (*parts_of(sampler), *parts_of(batch_sampler)):
            if type(part) is DistributedSampler:
                part.__class__ = ReshufflingSampler  # in place, since the script may hold it to call set_epoch
        return loader
    if not all(hasattr(loader, name) for name in ("dataset", "batch_sampler", "batch_size")):
        raise TypeError(
            f"prepare_data_loader can shard only a DataLoader, not a {type(loader).__name__}. "
            "If it is this worker's share already, pass add_dist_sampler=False."
        )
    if batch_sampler is not None and loader.batch_size is None:
        batches = _share_of(batch_sampler, loader.dataset, rank, world_size, run=1)
        return _with_samplers(loader, _BesideBatchSampler(loader.dataset, batches), batches)
    sampler = sampler if sampler is not None else batch_sampler.sampler
    share = _share_of(sampler, loader.dataset, rank, world_size, run=loader.batch_size or 1)
    if loader.batch_size is None:
        return _with_samplers(loader, share, None)
    return _with_samplers(loader, share, BatchSampler(share, loader.batch_size, getattr(loader, "drop_last", False)))


def _share_of(sampler: Any, dataset: Any, rank: int, world_size: int, run: int) -> ReshufflingSampler:
    kind = f"{type(sampler).__name__}/{_length(dataset)}"
    if _takes_each_item_once(sampler, dataset):
        share = ReshufflingSampler(dataset, world_size, rank, shuffle=isinstance(sampler, RandomSampler))
    else:
        _loaders_made[f"{rank}/{kind}"] += 1
        claim = functools.partial(_claim_order, f"sampler/{kind}/{_loaders_made[f'{rank}/{kind}']}")
        share = SharedSampler(sampler, world_size, rank, run, claim)
    like = f"{rank}/{kind}/{_length(getattr(sampler, 'indices', None))}"
    share.epoch, share.on_pass = _next_epochs.get(like, 0), functools.partial(_note_pass, like)
    return share


def _note_pass(like: str, epoch: int) -> None:
    _next_epochs[like] = epoch + 1


def _claim_order(name: str, epoch: int, order: str) -> str:
    return first_claim(f"{name}/{epoch}", order)


def _length(items: object) -> int | None:
    return len(items) if isinstance(items, Sized) else None


def _takes_each_item_once(sampler: Any, dataset: Any) -> bool:
    is_plain = type(sampler) in (SequentialSampler, RandomSampler) and len(sampler) == _length(dataset)
    return is_plain and not getattr(sampler, "replacement", False)


class _BesideBatchSampler(SequentialSampler):
    """The `sampler` that a loader with a batch sampler never reads. Scripts call `set_epoch` on it all the same."""

    def __init__(self, dataset: Any, batches: ReshufflingSampler) -> None:
        super().__init__(dataset)
        self.batches = batches

    def set_epoch(self, epoch: int) -> None:
        self.batches.set_epoch(epoch)


def _with_samplers(loader: DataLoader[Any], sampler: Sampler[Any], batch_sampler: Any) -> DataLoader[Any]:
    if can_be_copied(loader):
        made = copy.copy(loader)  # a subclass keeps its behaviour, whatever its constructor takes
    else:
        warnings.warn(
            f"prepare_data_loader replaces the {type(loader).__name__} with a plain DataLoader. To keep it, give it a "
            "DistributedSampler.",
            stacklevel=4,
        )
        settings = {name: getattr(loader, name) for name in _KEPT_SETTINGS if hasattr(loader, name)}
        made = DataLoader(loader.dataset, loader.batch_size, sampler=sampler, **settings)
        vars(made)["drop_last"] = getattr(loader, "drop_last", False)
    # DataLoader refuses assignments to these, for the sake of an iterator that it may have made already.
    vars(made).update(sampler=sampler, batch_sampler=batch_sampler, _iterator=None)
    return made


def can_be_copied(loader: object) -> bool:
    """Not if it keeps a further loader, iterator or sampler, through which it would go on reading everything."""
    if not isinstance(loader, DataLoader):
        return False
    others = [value for name, value in vars(loader).items() if name not in ("sampler", "batch_sampler", "_iterator")]
    return not any(isinstance(value, DataLoader | Iterator | Sampler) for value in others)
