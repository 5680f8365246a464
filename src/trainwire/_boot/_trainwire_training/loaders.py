"""Sees the first batches of each pass that a DataLoader makes, and whether the job trains on them."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

from .looking import Observer, checksum, sums_of, users_line

_COMPARED = 4  # batches of each pass
_LEAST_SAMPLES = 8
_MOST_LOADERS = 64


class _Pass:
    def __init__(self, loader: Any, steps: int) -> None:
        self.place = users_line()
        self.key = (self.place, id(loader.dataset))
        self.began_at = steps
        self.indices: list[Any] = []
        self.contents: list[int] = []
        self.batches = 0
        self.is_judged = False
        self.workers = loader.num_workers
        self.is_stream = hasattr(loader.dataset, "__iter__") and loader._dataset_kind == 1
        self.length = 0
        if not self.is_stream and type(loader.batch_sampler).__name__ == "BatchSampler":
            with contextlib.suppress(TypeError):
                self.length = len(loader.batch_sampler)
        parts = [loader.sampler, *_inner(loader.batch_sampler)]
        kinds = {kind.__name__: part for part in parts for kind in type(part).__mro__}
        share = kinds.get("DistributedSampler")
        self.shuffles = bool(share.shuffle) if share is not None else "RandomSampler" in kinds
        self.share = None if share is None else (share.rank, share.num_replicas, getattr(share, "seed", 0))
        self.source = "stream" if self.is_stream else "whole" if share is None else "share"
        self.epoch = getattr(share, "epoch", None)


class LoaderWatch:
    def __init__(self, observer: Observer) -> None:
        self.latest = ("", "")  # the place and kind of the loader that has last given a batch
        self._trained: _Pass | None = None
        self.optimizers = 0  # how many the job has made, which tells one training from the next
        self._last_batch_at = 0  # the step
        self._observer = observer
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._orders: dict[object, tuple[int, object, object]] = {}  # of each loader's last pass
        self._told: set[object] = set()

    @property
    def length(self) -> int:
        """Of the loader that was last trained on. A stream's is known only as far as it has been read."""
        return (self._trained.length or self._trained.batches) if self._trained else 0

    @property
    def has_run_out(self) -> bool:
        """The loader that was trained on shuffles, has given its last batch, and the job has made a step with that."""
        one = self._trained
        return bool(one and one.shuffles and one.batches == one.length and self._observer.steps > self._last_batch_at)

    def follow(self, module: Any) -> None:
        observer, iterator = self._observer, module._BaseDataLoaderIter
        observer.before(iterator, "__init__", self._begin)
        observer.before(iterator, "_reset", self._begin)
        observer.after(iterator, "_next_index", self._hear_index)
        observer.after(iterator, "__next__", self._hear_batch)

    def _begin(self, iterator: Any, loader: Any, *_: object, **__: object) -> None:
        if len(self._orders) < _MOST_LOADERS:
            self._passes[iterator] = _Pass(loader, self._observer.steps)

    def _hear_index(self, iterator: Any, index: Any) -> None:
        if (one := self._passes.get(iterator)) and len(one.indices) < _COMPARED and not one.is_stream:
            one.indices.append(list(index) if isinstance(index, list) else [index])

    def _hear_batch(self, iterator: Any, batch: Any) -> None:
        if not (one := self._passes.get(iterator)):
            return
        observer = self._observer
        one.batches, self._last_batch_at = one.batches + 1, observer.steps
        if one.batches == 1:
            one.began_at = observer.steps
        is_trained_on = observer.steps > one.began_at and observer.torch.is_grad_enabled()
        if is_trained_on:
            self._trained = one
        if observer.torch.is_grad_enabled():
            self.latest = (one.place, one.source)
        wanted = max(_COMPARED, 2 * one.workers) if one.is_stream and one.workers > 1 else 0
        if len(one.contents) < wanted:
            tensors = [tensor for tensor in observer.tensors_in(batch) if tensor.is_cpu]
            one.contents.append(checksum([sums_of(tensor, observer.torch).tolist() for tensor in tensors]))
        if is_trained_on and not one.is_judged and one.batches >= max(_COMPARED - 1, wanted):
            one.is_judged = True
            self._judge(one)

    def _judge(self, one: _Pass) -> None:
        first, second = set(one.contents[: one.workers]), set(one.contents[one.workers : 2 * one.workers])
        if len(first) == len(second) == 1 and first != second:
            self._tell_once("workers-repeat", place=one.place, workers=one.workers)
        if one.share and one.shuffles:
            self._tell_once("share", place=one.place, rank=one.share[0], of=one.share[1], seed=one.share[2])
        indices = [index for batch in one.indices[: _COMPARED - 1] for index in batch]
        if one.shuffles and len(indices) >= _COMPARED - 1 and all(type(index) is int for index in indices):
            earlier, order = self._orders.get(one.key), (checksum(indices), self.optimizers, one.epoch)
            self._orders[one.key] = order
            # Among few samples, the same order may come by chance.
            if earlier == order and (len(indices) >= _LEAST_SAMPLES or one.share):
                cause = "no-set-epoch" if one.share else "reseeded"
                self._tell_once("same-order", place=one.place, step=one.began_at, cause=cause)

    def _tell_once(self, kind: str, place: str, **fields: Any) -> None:
        if (kind, place) not in self._told:
            self._told.add((kind, place))
            self._observer.send(kind, place=place, **fields)


def _inner(sampler: Any) -> list[Any]:
    inner = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return [] if sampler is None else [sampler, *_inner(inner)]
