"""Gives each step the same batch and the same random numbers, wherever a process begins."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import itertools
import pickle
import weakref
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Protocol

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from trainwire.torch._loader import DeviceLoader
from trainwire.torch._progress.state import Bookmark, LoopPosition
from trainwire.torch._randomness import Generator, generators_among, global_generators
from trainwire.torch._sharding import can_be_copied, parts_of

_DRAWN_AT_ONCE = 64

_copies: weakref.WeakKeyDictionary[DataLoader[Any], DataLoader[Any]] = weakref.WeakKeyDictionary()
_epochs_set: dict[int, int] = {}  # by the id of a sampler

STEP, DATA, SAMPLER, BETWEEN_LOOPS = range(4)  # what the numbers are drawn for
_MASK = (1 << 32) - 1  # PyTorch's and NumPy's seeds have no more bits


class Resumable(Protocol):
    """What a pass needs of a `Recovery`."""

    seeds: StepSeeds
    mark: Bookmark | None
    is_resized: bool

    @property
    def replayed(self) -> LoopPosition | None: ...
    def thaw(self, frozen: bytes) -> Any: ...
    def refuse(self, reason: str) -> None: ...
    def warn(self, text: str) -> None: ...


class LoaderPass:
    """One pass over a loader, from any batch on, with the same random numbers as if none had been skipped."""

    def __init__(self, loader: Any, start: LoopPosition, recovery: Resumable) -> None:
        self._wrapper = loader if isinstance(loader, DeviceLoader) else None
        self._loader: Any = loader.wrapped if isinstance(loader, DeviceLoader) else loader
        self._first_step = start.step - start.item
        self._recovery = recovery
        self._seeds = recovery.seeds
        self._samplers = [
            part
            for name in ("batch_sampler", "sampler", "generator")
            for part in parts_of(getattr(self._loader, name, None))
        ]
        self._generators = generators_among(self._samplers)
        self._first_seeds = tuple(map(fingerprint, self._generators))
        self._saved_state = None
        if start.item and recovery.mark and (saved := recovery.thaw(recovery.mark.data)):
            self._first_seeds, self._saved_state = saved
        self._is_stateful = _keeps_own_place(self._loader, self._samplers)
        self._is_indexed = not self._is_stateful and _is_indexed(self._loader)
        self._share, self._batch_size = _share_of(self._loader) if self._is_indexed else (None, 0)
        self._order = _order_of(self._loader) if self._is_indexed and self._share is None else None
        self._sizes = _sizes_of(self._loader)
        self._samples_a_step = self._batch_size * self._share.num_replicas if self._share is not None else 0
        if self._order is not None:
            self._samples_a_step = self._sizes[0]
        self._prefetches = bool(self._wrapper and self._wrapper.prefetches and self._is_indexed)
        self._is_ahead = self._prefetches or (self._is_indexed and self._loader.num_workers > 0)
        replayed = recovery.replayed
        is_replayed = replayed is not None and replayed.inner_loop == start.inner_loop
        self._start = self._fitted(start) if start.item or is_replayed else start
        self._replayed = replayed if is_replayed and self._start.is_resized else None

    def __iter__(self) -> Iterator[tuple[LoopPosition, Any]]:
        _set_epoch([self._loader, *self._samplers], self._start.loop + self._start.epoch)
        if self._start.is_resized and self._share is None and self._recovery.is_resized:
            self._recovery.warn(
                "the number of workers has changed, and the loader has no DistributedSampler by which to share out "
                "the rest of this epoch. It may leave samples out, or repeat some."
            )
        states = [generator.get_state() for generator in self._generators]
        try:
            yield from self._with_positions(self._open())
        finally:  # so that the next pass does not depend on how many this process has made
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)

    def state(self) -> object:
        """What the next step needs beside its position, if anything."""
        if self._is_stateful:
            return self._first_seeds, self._loader.state_dict()
        return (self._first_seeds, None) if self._generators else None

    def _fitted(self, start: LoopPosition) -> LoopPosition:
        """The place in a loader that may have changed since."""
        (batch_size, dataset_size), refuse = self._sizes, self._recovery.refuse
        may_be_a_share = self._recovery.is_resized and self._share is None
        if dataset_size and start.dataset_size not in (0, dataset_size) and not may_be_a_share:
            refuse(f"the data has changed its length from {start.dataset_size} to {dataset_size} within an epoch")
        had, has = start.samples_after - start.samples, self._samples_a_step
        is_by_samples = has > 0 and self._loader.batch_sampler is not self._share
        if is_by_samples and not had:  # format 1 counted samples only for a DistributedSampler
            return start._replace(samples=start.item * has)
        if is_by_samples and had != has:
            return start._replace(is_resized=True)
        if not is_by_samples and batch_size and start.batch_size not in (0, batch_size):
            refuse(
                f"the batch size has changed from {start.batch_size} to {batch_size} within an epoch, and this loader "
                "cannot skip by samples"
            )
        return start

    def _with_positions(self, batches: Iterator[Any]) -> Iterator[tuple[LoopPosition, Any]]:
        step, loop, epoch, part, item, samples, _, is_resized, *_ = self._start
        while True:
            if not self._is_indexed:
                self._seeds.reseed(STEP, step)
            try:
                batch = next(batches)
            except StopIteration:
                if item == self._start.item > 0 and not is_resized:
                    self._recovery.refuse(f"the loader now ends before batch {item}, where this epoch was to go on")
                return
            if self._is_ahead:
                self._seeds.reseed(STEP, step)
            after = samples + self._samples_a_step
            if self._replayed and step <= self._replayed.step:
                after = self._replayed.samples_after
            yield LoopPosition(step, loop, epoch, part, item, samples, after, is_resized, *self._sizes), batch
            step, item, samples = step + 1, item + 1, after

    def _open(self) -> Iterator[Any]:
        self._seed_samplers()
        batches: Iterator[Any]
        if self._is_indexed:
            batches = iter(self._copy_with_own_indices())
        elif self._saved_state is not None and not self._start.is_resized:
            self._loader.load_state_dict(self._saved_state)
            batches = iter(self._loader)
        elif isinstance(self._loader, Sequence):
            batches = (self._loader[index] for index in range(self._start.item, len(self._loader)))
        else:
            batches = iter(self._loader)
            for step in range(self._first_step, self._start.step):
                self._seeds.reseed(STEP, step)
                next(batches, None)
        return self._wrapper.moved(batches, self._prefetches) if self._wrapper else batches

    def _seed_samplers(self, chunk: int = 0) -> None:
        self._seeds.reseed(SAMPLER, self._first_step, chunk)
        if chunk == 0:
            seed_all(self._generators, self._first_seeds, SAMPLER, self._first_step)

    def _copy_with_own_indices(self) -> DataLoader[Any]:
        """Persistent workers belong to the copy, so that is kept."""
        loader = self._loader
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        if (made := _copies.get(loader)) is None:
            made = copy.copy(loader)
            vars(made).update({name: _Indices(), "_iterator": None})
            if loader.persistent_workers:
                _copies[loader] = made
        getattr(made, name).source = weakref.WeakMethod(self._indices)
        return made

    def _indices(self) -> Iterator[Any]:
        loader = self._loader
        if self._start.is_resized and self._share is not None:
            indices = self._rest_of_epoch(self._share)
        elif self._start.is_resized and self._order is not None:
            indices = self._rest_of_own_order(self._order)
        else:
            sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            indices = itertools.islice(self._draw(sampler), self._start.item, None)
        for step, index in enumerate(indices, self._start.step):
            if loader.num_workers:
                yield _Seeded(index, self._seeds.first, step)
            else:
                self._seeds.reseed(DATA if self._is_ahead else STEP, step)
                yield index

    def _draw(self, sampler: Iterable[Any]) -> Iterator[Any]:
        """Several at once, under a seed of their own, so that what the steps draw does not change the order."""
        self._seed_samplers()
        source = iter(sampler)
        for chunk in itertools.count(1):
            # A batch sampler may fill one list again and again.
            drawn = [item[:] if type(item) is list else item for item in itertools.islice(source, _DRAWN_AT_ONCE)]
            yield from drawn
            if len(drawn) < _DRAWN_AT_ONCE:
                return
            self._seed_samplers(chunk)

    def _rest_of_epoch(self, share: DistributedSampler[Any]) -> Iterator[Any]:
        """The ranks take turns in one order of all samples, so what they have seen is the start of that order."""
        alone = copy.copy(share)
        size = len(vars(share).get("dataset", ()))
        vars(alone).update(num_replicas=1, rank=0, num_samples=size, total_size=size)
        order, samples = list(self._draw(alone)), self._start.samples
        if replayed := self._replayed:  # these updates are skipped, so any samples will do
            count = (replayed.item + 1 - self._start.item) * self._batch_size * share.num_replicas
            yield from self._batches(share, list(itertools.islice(itertools.cycle(order), samples, samples + count)))
            samples = replayed.samples_after
        rest = order[samples:]
        if vars(share).get("drop_last"):
            del rest[len(rest) - len(rest) % share.num_replicas :]
        rest += itertools.islice(itertools.cycle(order), -len(rest) % share.num_replicas)
        yield from self._batches(share, rest)

    def _rest_of_own_order(self, order: Iterable[Any]) -> Iterator[Any]:
        """It may be endless."""
        size, samples = self._samples_a_step, self._start.samples
        if replayed := self._replayed:
            any_batch = list(itertools.islice(self._draw(order), size))
            yield from itertools.repeat(any_batch, replayed.item + 1 - self._start.item)
            samples = replayed.samples_after
        rest = itertools.islice(self._draw(order), samples, None)
        yield from BatchSampler(rest, size, self._loader.batch_sampler.drop_last)

    def _batches(self, share: DistributedSampler[Any], of_all_ranks: list[Any]) -> Iterable[Any]:
        own, batch_sampler = of_all_ranks[share.rank :: share.num_replicas], self._loader.batch_sampler
        if batch_sampler is None or batch_sampler is share:
            return own
        return BatchSampler(own, self._batch_size, batch_sampler.drop_last)


class _Indices:
    source: Any

    def __iter__(self) -> Iterator[Any]:
        indices: Iterator[Any] = self.source()()
        return indices


class _Seeded:
    """On its way to one of a loader's processes. Unpickling seeds that process, just before it loads the batch."""

    def __init__(self, *content: Any) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_for, self._content


def _seed_for(index: Any, first_seeds: Sequence[int], step: int) -> Any:
    seed_all(generators_among(global_generators()), first_seeds, DATA, step)
    return index


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_indexed(loader: Any) -> bool:
    return can_be_copied(loader) and not isinstance(loader.dataset, IterableDataset)


def _keeps_own_place(loader: Any, samplers: Sequence[object]) -> bool:
    """Where indices are all of the state, they do more: they seed the loader's processes, and allow a resize."""
    if not _has_state(loader) or not getattr(loader, "use_stateful_dataloader", True):  # Accelerate's switch
        return False
    parts = [part for part in samplers if not type(part).__module__.startswith("torchdata.")]
    return not _is_indexed(loader) or any(map(_has_state, (loader.dataset, *parts)))


def _share_of(loader: DataLoader[Any]) -> tuple[DistributedSampler[Any] | None, int]:
    """The sampler that gives this rank its turns, and how many of its items make a batch."""
    sampler, size = loader.sampler if loader.batch_sampler is None else loader.batch_sampler, 1
    if isinstance(sampler, BatchSampler):
        sampler, size = getattr(sampler, "sampler", None), getattr(sampler, "batch_size", 1)  # type: ignore[assignment]
    return (sampler, size) if isinstance(sampler, DistributedSampler) else (None, 0)


def _order_of(loader: DataLoader[Any]) -> Iterable[Any] | None:
    """The sampler whose items are merely cut into batches, if that is how they are made."""
    batches: Any = loader.batch_sampler
    is_plain = type(batches) is BatchSampler or (isinstance(batches, BatchSampler) and loader.batch_size)
    return batches.sampler if is_plain else None


def _sizes_of(loader: Any) -> tuple[int, int]:
    """Of a batch and of the dataset, or 0."""
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", 0)
    data = loader if isinstance(loader, Sequence) else getattr(loader, "dataset", None)
    has_length = isinstance(data, Sized) and not isinstance(data, IterableDataset)
    return size if type(size) is int else 0, len(data) if has_length else 0  # type: ignore[arg-type]


def _set_epoch(candidates: Sequence[Any], epoch: int) -> None:
    """Unless the script does that itself, with numbers of its own."""
    with contextlib.suppress(StopIteration):
        sampler = next(part for part in candidates if hasattr(part, "set_epoch"))
        if getattr(sampler, "epoch", getattr(sampler, "iteration", None)) in (0, _epochs_set.get(id(sampler), 0)):
            sampler.set_epoch(epoch)
            _epochs_set[id(sampler)] = epoch


class StepSeeds:
    """Seeds the random generators at each step, so that any rank's numbers follow from its first seeds and the step.

    Nothing then has to be saved for them, not even by a rank that dies. Ranks that the script seeded alike still draw
    alike, and other ranks still differ.
    """

    def __init__(self, more: Sequence[object]) -> None:
        on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
        self._generators = generators_among([*global_generators(), *more, *on_gpu])
        self.first = tuple(map(fingerprint, self._generators))

    def adopt(self, first: Sequence[int]) -> None:
        """Those of an earlier attempt, in case the script sets no seed."""
        self.first = (*first, *self.first[len(first) :])

    def reseed(self, purpose: int, number: int, part: int = 0) -> None:
        seed_all(self._generators, self.first, purpose, number, part)


def seed_all(generators: Sequence[Generator], first: Sequence[int], purpose: int, number: int, part: int = 0) -> None:
    # Odd factors, so that no two steps of a run get one seed.
    offset = (4 * number + purpose) * 0x9E3779B1 + part * 0x85EBCA6B
    for generator, seed in zip(generators, first, strict=False):
        generator.seed((seed + offset) & _MASK)


def fingerprint(generator: Generator) -> int:
    """Of the seed where there is one: PyTorch's state also holds padding, and what the script has drawn."""
    owner = getattr(generator.get_state, "__self__", None)
    state: Any = owner.initial_seed() if isinstance(owner, torch.Generator) else generator.get_state()
    return int.from_bytes(hashlib.sha256(pickle.dumps(state, 4)).digest()[:4], "big")
