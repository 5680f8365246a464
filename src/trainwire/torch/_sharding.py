"""Makes a DataLoader that gives one rank its share of what the user's loader gives.

Its samplers wait for no peer, since a script may use a loader on one rank only.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from trainwire.torch._process_group import first_claim
from trainwire.torch._randomness import CommonRandomness, is_generator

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

_RANK_NAMES = {"rank", "global_rank", "dp_rank", "data_parallel_rank", "process_index", "shard_id"}
_SIZE_NAMES = {"num_replicas", "world_size", "dp_size", "data_parallel_size", "num_processes", "num_shards"}
_DRAWN_AT_ONCE = 256  # changing the generators' states costs as much as drawing about this many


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


class ReshufflingSampler(DistributedSampler[Any]):
    """A DistributedSampler that moves on to the next epoch by itself, unless `set_epoch` has named one."""

    _last_epoch: int | None = None
    on_pass: Callable[[int], None] | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._last_epoch = epoch, None

    def __iter__(self) -> Iterator[Any]:
        # A generator, because a DataLoader with workers makes one iterator that it never uses.
        self._begin_pass()
        yield from super().__iter__()

    def _begin_pass(self) -> None:
        if self.epoch == self._last_epoch:
            self.epoch += 1
        self._last_epoch = self.epoch
        if self.on_pass:
            self.on_pass(self.epoch)


class SharedSampler(ReshufflingSampler):
    """Every rank draws the whole of the user's sampler alike, and keeps its turn of `run` items at a time.

    Runs keep together what a sampler meant for one batch. Other attributes are those of the user's sampler.
    """

    def __init__(
        self, sampler: Iterable[Any], num_replicas: int, rank: int, run: int, first_claim: Callable[[int, str], str]
    ) -> None:
        self.num_replicas, self.rank, self.epoch = num_replicas, rank, 0
        self._run = run
        self._first_claim = first_claim
        self._is_compared = False
        self._epoch_it_had: int | None = 0
        self._sampler: Any = sampler

    def __getattr__(self, name: str) -> Any:
        # The sampler's own state counts the items of all ranks, and some that were drawn ahead.
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self._sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = "_sampler" not in vars(self) or name in vars(self) or hasattr(type(self), name)
        if is_ours:
            super().__setattr__(name, value)
        else:
            setattr(self._sampler, name, value)

    def __len__(self) -> int:
        return math.ceil(len(self._sampler) / self.num_replicas)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._pass_epoch_on()

    def __iter__(self) -> Iterator[Any]:
        items, size = self._draw(), self._run * self.num_replicas
        first = turn = list(itertools.islice(items, size))
        while turn:
            run = math.ceil(len(turn) / self.num_replicas)
            # A last, short turn is filled from the start, as DistributedSampler does, so that no rank has more.
            filled = itertools.chain(turn, itertools.cycle(first))
            yield from itertools.islice(filled, self.rank * run, (self.rank + 1) * run)
            turn = list(itertools.islice(items, size))

    def _draw(self) -> Iterator[Any]:
        own_epoch = self._its_epoch()
        if own_epoch is not None and own_epoch != self._epoch_it_had:  # the script told the sampler itself
            super().set_epoch(own_epoch)
        self._begin_pass()
        if own_epoch not in (None, self.epoch):
            self._pass_epoch_on()
        self._epoch_it_had = self._its_epoch()

        randomness = CommonRandomness(parts_of(self._sampler), self.epoch)
        with randomness.in_force():
            source = iter(self._sampler)
        while True:
            with randomness.in_force():
                # A batch sampler may fill one list again and again.
                drawn = [item[:] if type(item) is list else item for item in itertools.islice(source, _DRAWN_AT_ONCE)]
            self._compare_with_peers(drawn)
            yield from drawn
            if len(drawn) < _DRAWN_AT_ONCE:
                return

    def _with_set_epoch(self) -> Any:
        return next((part for part in parts_of(self._sampler) if hasattr(part, "set_epoch")), None)

    def _its_epoch(self) -> int | None:
        sampler = self._with_set_epoch()
        epoch = getattr(sampler, "epoch", getattr(sampler, "_epoch", None))
        return epoch if isinstance(epoch, int) else None

    def _pass_epoch_on(self) -> None:
        if (sampler := self._with_set_epoch()) is not None:
            with CommonRandomness(parts_of(self._sampler), self.epoch).in_force():  # some shuffle there
                sampler.set_epoch(self.epoch)
            self._epoch_it_had = self._its_epoch()

    def _compare_with_peers(self, drawn: list[Any]) -> None:
        if self._is_compared:
            return
        self._is_compared = True
        digest, count = hashlib.sha256(repr(_plain(drawn)).encode()).hexdigest(), _count_fixed_indices(self._sampler)
        first_digest, first_count = self._first_claim(self.epoch, f"{digest} {count}").split()
        if first_digest == digest:
            return
        text = (
            f"prepare_data_loader: the {type(self._sampler).__name__} gives other items on rank {self.rank} than on "
            "another rank, so the shares overlap or leave samples out. Build it from the same indices and seed on "
            "every rank. If it holds only this rank's share already, pass add_dist_sampler=False."
        )
        # Other samplers may merely draw at random, and one of another size may be a loader that only its rank has.
        if min(count, int(first_count)) > 0 and abs(count - int(first_count)) <= 1:
            raise ValueError(text)
        warnings.warn(text, stacklevel=1)


def _count_fixed_indices(sampler: object) -> int:
    """0 unless its order follows from a list of indices alone."""
    fixed = (part for part in parts_of(sampler) if isinstance(part, Sequence | SubsetRandomSampler))
    return len(next(fixed, ()))


def parts_of(sampler: object, depth: int = 4) -> Iterator[Any]:
    """The sampler, then the samplers and random generators that it holds."""
    yield sampler
    if depth == 0 or is_generator(sampler):
        return
    for name, value in getattr(sampler, "__dict__", {}).items():
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        for member in members:
            if not _is_part(name, member):
                break  # at once, for a long list of indices
            yield from parts_of(member, depth - 1)


def is_distributed(sampler: object) -> bool:
    """Libraries have distributed samplers that do not extend PyTorch's, but each keeps a rank and a count of ranks."""
    for part in parts_of(sampler):
        fields = {name.lstrip("_"): value for name, value in getattr(part, "__dict__", {}).items()}
        has_peers = any(isinstance(fields.get(name), int) and fields[name] > 1 for name in _SIZE_NAMES)
        if isinstance(part, DistributedSampler) or (has_peers and _RANK_NAMES & fields.keys()):
            return True
    return False


def _is_part(name: str, value: object) -> bool:
    if isinstance(value, Sampler) or is_generator(value):
        return True
    # PyTorch takes any iterable for a sampler, so only a name tells.
    return isinstance(value, Iterable) and hasattr(value, "__dict__") and "sampler" in f"{name} {type(value)}".lower()


def _plain(item: Any) -> Any:
    """The numbers and strings in it. The text of any other object may hold its address, which differs by rank."""
    if isinstance(item, list | tuple):
        return [_plain(part) for part in item]
    if isinstance(item, torch.Tensor) or type(item).__module__ == "numpy":
        return item.tolist()
    return item if isinstance(item, int | float | str) else None
