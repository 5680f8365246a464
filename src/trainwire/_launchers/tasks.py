"""Launchers that start one copy of the command for each rank, and tell it its place through variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from trainwire._launchers.ancestry import Ancestor
from trainwire._launchers.job import check_rank, whole_number


@dataclass(frozen=True)
class Surroundings:
    environ: Mapping[str, str]
    ancestors: Sequence[Ancestor]
    once_per_host: bool = False  # the command is itself a launcher, such as torchrun

    def nearest(self, names: Sequence[str]) -> Ancestor:
        """An empty stand-in where none has such a name."""
        return next((ancestor for ancestor in self.ancestors if ancestor.name in names), Ancestor("", None))


@dataclass(frozen=True)
class LaunchedTask:
    source: str
    size: int
    rank: int
    hosts: Sequence[str]  # where rank 0 may be, likeliest first
    job_id: str
    advice: str
    local_rank_variable: str = ""


@dataclass(frozen=True)
class TaskLauncher:
    name: str
    variables: tuple[str, ...]  # all are set in its tasks
    daemons: tuple[str, ...]  # the names of the processes that start its tasks
    size_variable: str  # empty where it does not say how many tasks it has started
    read: Callable[[Surroundings], LaunchedTask | None]  # None: the variables are only those of a batch script


def size_and_rank(environ: Mapping[str, str], size_name: str, rank_name: str) -> tuple[int, int]:
    size, rank = whole_number(environ.get(size_name, ""), size_name, 1), whole_number(environ[rank_name], rank_name)
    check_rank(rank, size, rank_name, size_name)
    return size, rank
