"""Answers what workers ask of the driver."""

from __future__ import annotations

import os
import pickle
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from trainwire._background import in_background
from trainwire._net.explain.words import ranks
from trainwire._protocol.events import GATHER, Fetch, ListCheckpoints, Meet, NextBatches, NextCall
from trainwire._protocol.requests import RemoveFolder
from trainwire._storage.index import Entry
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.checkpoints.transfer import FileTransfer
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.datasets import Shards


class WorkerRequests:
    def __init__(self, agents: Agents, transfer: FileTransfer, context: RunContext, wake: Callable[..., None]) -> None:
        self.idle: dict[int, tuple[int, NextCall]] = {}  # a WorkerGroup's ranks, with their questions
        self._agents = agents
        self._transfer = transfer
        self._checkpoints = context.run.checkpoints
        self._note_damage = context.note_damage
        self._latest: dict[str, Future[Any]] = {}  # by series
        self._wake = wake
        self._returned: set[int] = set()
        self._at_barrier: dict[int, tuple[int, Meet]] = {}
        self._listings: list[tuple[int, int, ListCheckpoints]] = []
        self._copies: dict[tuple[int, str, int], Future[str]] = {}
        self._answers: list[tuple[int, int, Future[Any]]] = []

    def ask(self, rank: int, number: int, question: object) -> None:
        match question:
            case Meet():
                self._at_barrier[rank] = (number, question)
            case ListCheckpoints(_, series) if series:
                if series not in self._latest:
                    self._latest[series] = in_background(self._list_latest_intact, series)
                self._answer_later(rank, number, self._latest[series])
            case ListCheckpoints():
                self._listings.append((rank, number, question))
            case Fetch():
                self._answer_later(rank, number, self._copy(self._agents.host_of_rank[rank], question.name))
            case NextCall():
                self.idle[rank] = (number, question)

    def read_shard(self, rank: int, number: int, question: NextBatches, shards: Shards) -> None:
        self._answer_later(rank, number, in_background(shards.streams[rank, question.dataset].read, question))

    def finish(self, rank: int) -> None:
        self._returned.add(rank)

    def tick(self, first_unstored: Callable[[int], float]) -> None:
        if self._at_barrier and (self._returned or len(self._at_barrier) == len(self._agents.host_of_rank)):
            outcome = self._outcome_of_barrier()
            while self._at_barrier:
                rank, (number, _) = self._at_barrier.popitem()
                self._agents.answer(rank, number, outcome)
        for listing in [listing for listing in self._listings if listing[2].reports <= first_unstored(listing[0])]:
            self._listings.remove(listing)
            self._answer_later(*listing[:2], in_background(self._list, self._checkpoints.of_series()))
        for answer in [answer for answer in self._answers if answer[2].done()]:
            self._answers.remove(answer)
            self._agents.answer(*answer[:2], answer[2].exception() or answer[2].result())

    def _answer_later(self, rank: int, number: int, answer: Future[Any]) -> None:
        self._answers.append((rank, number, answer))
        answer.add_done_callback(self._wake)

    def _list(self, entries: list[Entry]) -> tuple[bool, list[Any]]:
        store = self._checkpoints.store
        listed = [(one.name, store.place_of(one).path, one.metrics, one.status) for one in entries]
        return store.place.filesystem is None, listed

    def _list_latest_intact(self, series: str) -> tuple[bool, list[Any]]:
        self._checkpoints.latest_intact(self._note_damage, series)
        return self._list(self._checkpoints.of_series(series)[-1:])

    def _outcome_of_barrier(self) -> bytes | RuntimeError:
        callers = defaultdict(list)
        for rank, (_, meet) in self._at_barrier.items():
            callers[meet.call].append(rank)
        if self._returned:
            return RuntimeError(f"{next(iter(callers))}() cannot finish: {ranks(self._returned)} returned without it.")
        if len(callers) > 1:
            calls = " while ".join(f"{ranks(group)} called {call}()" for call, group in callers.items())
            return RuntimeError(f"The workers are out of step: {calls}.")
        if GATHER in callers:
            return pickle.dumps([pickle.loads(self._at_barrier[rank][1].data) for rank in sorted(self._at_barrier)])
        return self._at_barrier[0][1].data

    def _copy(self, host: int, name: str) -> Future[str]:
        """One for all of a host's workers."""
        entry = next((entry for entry in self._checkpoints.entries if entry.name == name), None)

        def send() -> str:
            if entry is None:
                raise FileNotFoundError(f"The checkpoint {name} is no longer kept.")
            with self._checkpoints.reading(entry) as folder:
                return self._transfer.push(host, folder)

        self._remove_stale_copies()
        key = (host, name, _fingerprint(entry) if entry else 0)
        if key not in self._copies or (self._copies[key].done() and self._copies[key].exception()):
            self._copies[key] = in_background(send)
        return self._copies[key]

    def _remove_stale_copies(self) -> None:
        """Or a loop that opens each new checkpoint would fill its host's disk."""
        kept = {(entry.name, _fingerprint(entry)) for entry in self._checkpoints.entries}
        for key in [key for key, copy in self._copies.items() if key[1:] not in kept and copy.done()]:
            if not (copy := self._copies.pop(key)).exception():
                self._agents.hosts[key[0]].agent.call(RemoveFolder(os.fsencode(copy.result())))


def _fingerprint(entry: Entry) -> int:
    """Tells apart two checkpoints that have had one name."""
    return hash(tuple(entry.files.items()))
