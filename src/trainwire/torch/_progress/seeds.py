"""Seeds the random generators at each step, so that any rank's numbers follow from its first seeds and the step.

Nothing then has to be saved for them, not even by a rank that dies.
"""

from __future__ import annotations

import hashlib
import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from trainwire.torch._randomness import Generator, as_generator

STEP, DATA, SAMPLER, BETWEEN_LOOPS = range(4)  # what the numbers are drawn for
_MASK = (1 << 32) - 1  # PyTorch's and NumPy's seeds have no more bits


class Seeds:
    """Ranks that the script seeded alike still draw alike, and other ranks still differ."""

    def __init__(self, more: Sequence[object]) -> None:
        on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
        self._generators = generators_among([*_everywhere(), *more, *on_gpu])
        self.first = tuple(map(fingerprint, self._generators))

    def adopt(self, first: Sequence[int]) -> None:
        """Those of an earlier attempt, in case the script sets no seed."""
        self.first = (*first, *self.first[len(first) :])

    def reseed(self, purpose: int, number: int, part: int = 0) -> None:
        seed_all(self._generators, self.first, purpose, number, part)


def seed_loader_process(first: Sequence[int], step: int) -> None:
    seed_all(generators_among(_everywhere()), first, DATA, step)


def seed_all(generators: Sequence[Generator], first: Sequence[int], purpose: int, number: int, part: int = 0) -> None:
    # Odd factors, so that no two steps of a run get one seed.
    offset = (4 * number + purpose) * 0x9E3779B1 + part * 0x85EBCA6B
    for generator, seed in zip(generators, first, strict=False):
        generator.seed((seed + offset) & _MASK)


def generators_among(values: Sequence[object]) -> list[Generator]:
    unique = {id(value): value for value in values}
    return [generator for value in unique.values() if (generator := as_generator(value))]


def fingerprint(generator: Generator) -> int:
    """Of the seed where there is one: PyTorch's state also holds padding, and what the script has drawn."""
    owner = getattr(generator.get_state, "__self__", None)
    state: Any = owner.initial_seed() if isinstance(owner, torch.Generator) else generator.get_state()
    return int.from_bytes(hashlib.sha256(pickle.dumps(state, 4)).digest()[:4], "big")


def _everywhere() -> list[object]:
    return [torch.default_generator, random, numpy.random]
