"""A verdict, and how it reads. The headline and the line below it were observed; the cause and the fix are inferred."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trainwire._net.explain.words import listing, printable, ranks

Kind = Literal["replicas-differ", "same-batches", "same-order", "not-finite", "unchanging", "one-file", "unlike-start"]
_NAMED = 3


@dataclass(frozen=True)
class WrongVerdict:
    kind: Kind
    cause: str  # a code, within the kind
    step: int | None
    ranks: tuple[int, ...]
    headline: str
    seen: str
    explanation: str
    fix: str
    subject: str = ""  # what tells it from another finding of its cause

    def fields(self) -> dict[str, Any]:
        """For the log."""
        opening = (
            "Wrong" if self.step is None else f"Wrong since step {self.step}" if self.step else "Wrong from the start"
        )
        lines = [
            f"{opening}: {self.headline}.",
            f"  {self.seen}",
            f"Cause    {self.explanation}",
            f"Fix      {self.fix}",
        ]
        text = "\n".join(printable(" ".join(line.splitlines())) for line in lines)
        return {"kind": self.kind, "cause": self.cause, "step": self.step, "ranks": list(self.ranks), "text": text}


def some_of(names: Sequence[str], count: int) -> str:
    return listing(list(names)) if count <= _NAMED + 1 else f"{', '.join(names[:_NAMED])} and {count - _NAMED} more"


def groups_of(values: Mapping[int, Hashable]) -> dict[Any, list[int]]:
    """The ranks that have each value, the largest group first."""
    groups = defaultdict(list)
    for rank, value in sorted(values.items()):
        groups[value].append(rank)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def by_rank(values: Mapping[int, Hashable]) -> str:
    """As in: 0.1 on ranks 0-2 and 0.2 on rank 3."""
    return listing([f"{value} on {ranks(group)}" for value, group in list(groups_of(values).items())[:_NAMED]])


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def at(place: str) -> str:
    return f" at {place}" if place else ""
