"""Names, lists and figures, as findings spell them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

_MAX_LISTED = 5


class _Named(Protocol):
    @property
    def name(self) -> str: ...


class Names:
    """Labels for hosts, distinct even where the host names are not."""

    def __init__(self, hosts: Sequence[_Named]) -> None:
        uses = Counter(host.name for host in hosts)
        self._labels = [host.name if uses[host.name] == 1 else f"{host.name}#{i}" for i, host in enumerate(hosts)]

    def __getitem__(self, index: int) -> str:
        return self._labels[index]

    def of(self, indices: Iterable[int]) -> str:
        return listing([self._labels[index] for index in sorted(set(indices))])


def listing(items: Sequence[str]) -> str:
    if len(items) > _MAX_LISTED:
        items = [*items[: _MAX_LISTED - 1], f"{len(items) - _MAX_LISTED + 1} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def ranks(numbers: Iterable[int]) -> str:
    """As in: rank 3; ranks 0-2 and 7."""
    ordered = sorted(numbers)
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listing(spans)}"


def speed(mbit: float) -> str:
    return f"{mbit / 1000:.1f} Gbit/s" if mbit >= 1000 else f"{mbit:.0f} Mbit/s"


def printable(text: str) -> str:
    """Hosts and saved reports supply names: none may steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in text)


def span_of(ports: Sequence[int]) -> str:
    return str(ports[0]) if min(ports) == max(ports) else f"{min(ports)}-{max(ports)}"
