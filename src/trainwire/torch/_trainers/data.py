"""Records the random generators and the place in a pass over the data, and goes there again."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainwire.torch._randomness import Generator, as_generator, global_generators
from trainwire.torch._trainers.adapting import Patches

_PARTS_OF_LOADER = ("base_dataloader", "batch_sampler", "sampler", "dataset", "collate_fn", "data_collator")
_DEPTH = 5
_PROBED = 4

States = dict[str, Any]  # of generators, by name


class DataPlace:
    """A pass is repeated from the generators' states at three moments.

    Those at its start and its first fetch decide the order. Those at its latest fetch decide the batch that was read
    ahead. The batches in between are skipped.
    """

    def __init__(self, holders: Sequence[object]) -> None:
        """`holders` may have generators of their own as attributes."""
        self.taken = 0
        self._holders = holders
        self._loaders: Sequence[Any] = ()
        self._generators: dict[str, Generator] = {}
        self._start: States = {}
        self._first: States = {}
        self._latest: tuple[int, States] = (0, {})
        self._fetches = 0
        self._is_repeating = False

    @property
    def latest_fetch(self) -> int:
        """The number of its first batch."""
        return self._latest[0]

    def begin_pass(self, loaders: Sequence[Any], taken: int = 0) -> None:
        """Just before its iterator is made."""
        if not self._is_repeating:
            self._loaders, self.taken, self._fetches = loaders, taken, 0
            self._find_generators()
            self._start, self._first, self._latest = self._read(), {}, (taken, {})

    def before_fetch(self) -> None:
        """Of one batch, or of several with nothing else in between."""
        self._fetches += 1
        if self._fetches == 2:  # some are made on their first use
            self._find_generators()
        self._latest = (self.taken, self._read())
        self._first = self._first or self._latest[1]

    def state_dict(self) -> dict[str, Any]:
        moments = {"start": self._start, "first": self._first, "latest": self._latest, "now": self._read()}
        return {"taken": self.taken, **moments}

    def load_generators(self, state: dict[str, Any]) -> None:
        self._find_generators()
        self._write(state["now"])

    def repeat(self, state: dict[str, Any], make: Callable[[], Iterator[Any]], is_first_pass: bool) -> Iterator[Any]:
        """Returns an iterator that stands just before the latest fetch, as do the generators."""
        count, latest = state["latest"]
        self._is_repeating = True
        for loader in map(_innermost, self._loaders):
            if getattr(loader, "persistent_workers", False):  # only the pass that starts them draws their seed
                loader._iterator = None if is_first_pass else iter(loader)
        # A loader may read one ahead, so the batch before the latest fetch is really loaded.
        with self._skipping(max(count - 1, 0)) as skipped:
            self._write(state["start"])
            batches = make()
            self._write(state["first"])
            if count:
                next(batches, None)
        for _ in range(count - 1 - sum(skipped)):  # not by iterating, at which Lightning's fetcher starts again
            next(batches, None)
        self._is_repeating = False
        self._find_generators()
        self._write(latest)
        self._start, self._first, self._latest = state["start"], state["first"], (count, latest)
        self.taken = count
        return batches

    @contextlib.contextmanager
    def _skipping(self, count: int) -> Iterator[list[int]]:
        """Drops that many indices of the loader, unloaded. The list gets their number once that has happened."""
        skipped: list[int] = []
        if not (count and self._can_skip()):
            yield skipped
            return

        def next_index(real: Callable[[Any], Any], iterator: Any) -> Any:
            if not skipped and iterator._dataset is self._loaders[0].dataset:
                skipped.append(count)
                for _ in range(count):
                    real(iterator)
            return real(iterator)

        with Patches() as patches:
            patches.wrap(_BaseDataLoaderIter, "_next_index", next_index)
            yield skipped

    def _can_skip(self) -> bool:
        loader, *others = self._loaders
        is_known = type(loader).__iter__ is DataLoader.__iter__ or type(loader).__name__ == "DataLoaderShard"
        if others or not is_known or isinstance(loader.dataset, IterableDataset):
            return False
        if not loader.num_workers:
            return True
        # The generators of a loader's processes cannot be recorded. If loading draws, only loading brings them there.
        probe = DataLoader(_DrawProbe(loader, self._read), batch_size=None, num_workers=1)
        with contextlib.suppress(Exception):
            return not next(iter(probe))
        return False

    def _find_generators(self) -> None:
        found = dict(zip(("torch", "python", "numpy"), global_generators(), strict=True))
        if torch.cuda.is_initialized():
            found["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
        for number, holder in enumerate(self._holders):
            found |= _attributes(f"holder{number}", holder, 0)
        for number, loader in enumerate(self._loaders):
            found |= _attributes(f"loader{number}", loader, _DEPTH)
        self._generators = {name: generator for name, value in found.items() if (generator := as_generator(value))}

    def _read(self) -> States:
        return {name: _plain(generator.get_state()) for name, generator in self._generators.items()}

    def _write(self, states: States) -> None:
        for name in self._generators.keys() & states.keys():
            state = states[name]
            is_torchs = isinstance(state, bytes)
            self._generators[name].set_state(
                torch.tensor(list(state), dtype=torch.uint8, device="cpu") if is_torchs else state
            )


def without_generators(taken: int, latest: int) -> dict[str, Any]:
    """A state for `DataPlace` that has nothing but the place."""
    return {"taken": taken, "start": {}, "first": {}, "latest": (latest, {}), "now": {}}


class _DrawProbe(torch.utils.data.Dataset[bool]):
    """Says whether loading draws random numbers. It runs in a process of its own, as the loader's code expects."""

    def __init__(self, loader: Any, read: Callable[[], States]) -> None:
        self._loader = loader
        self._read = read

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> bool:
        before, data = pickle.dumps(self._read()), self._loader.dataset
        self._loader.collate_fn([data[number] for number in range(min(_PROBED, len(data)))])
        return pickle.dumps(self._read()) != before


def _innermost(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)


def _plain(state: Any) -> Any:
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else state


def _attributes(prefix: str, holder: object, depth: int) -> dict[str, object]:
    values: Iterable[tuple[str, object]] = list(getattr(holder, "__dict__", {}).items())
    found = {f"{prefix}.{name}": value for name, value in values}
    for name, value in values:
        if depth and name in _PARTS_OF_LOADER:
            found |= _attributes(f"{prefix}.{name}", value, depth - 1)
    return found
