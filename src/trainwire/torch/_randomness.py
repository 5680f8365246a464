"""Makes a sampler draw the same numbers on every rank, however the ranks were seeded."""

from __future__ import annotations

import contextlib
import importlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

# NumPy loads this on first use, which may be inside a sampler, too late to seed it.
with contextlib.suppress(ImportError):
    importlib.import_module("numpy.random")


@dataclass(frozen=True)
class Generator:
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


class CommonRandomness:
    """States for the global generators, and for those among `candidates`, that depend only on `epoch`."""

    def __init__(self, candidates: Iterable[object], epoch: int) -> None:
        self._generators = generators_among([*global_generators(), *candidates])
        self._states = self._read()
        with self.in_force():
            for number, generator in enumerate(self._generators):
                generator.seed(random.Random(f"{epoch} {number}").getrandbits(32))

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Afterwards each generator is as it was, so dropout and augmentation stay this rank's own."""
        own = self._read()
        self._write(self._states)
        try:
            yield
        finally:
            self._states = self._read()
            self._write(own)

    def _read(self) -> list[Any]:
        return [generator.get_state() for generator in self._generators]

    def _write(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)


def global_generators() -> list[object]:
    return [torch.default_generator, random, sys.modules.get("numpy.random")]


def generators_among(values: Iterable[object]) -> list[Generator]:
    unique = {id(value): value for value in values}
    return [generator for value in unique.values() if (generator := as_generator(value))]


def is_generator(value: object) -> bool:
    return as_generator(value) is not None


def as_generator(value: Any) -> Generator | None:
    if isinstance(value, torch.Generator):
        return Generator(value.get_state, value.set_state, value.manual_seed)
    if value is random or (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)):
        return Generator(value.getstate, value.setstate, value.seed)
    if not (numpy_random := sys.modules.get("numpy.random")):
        return None
    if value is numpy_random or isinstance(value, numpy_random.RandomState):
        return Generator(lambda: value.get_state(legacy=False), value.set_state, value.seed)
    if isinstance(value, numpy_random.Generator):
        bits = value.bit_generator

        def set_state(state: Any) -> None:
            bits.state = state

        return Generator(lambda: bits.state, set_state, lambda seed: set_state(type(bits)(seed).state))
    return None
