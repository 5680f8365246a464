"""Answers what workers ask of the driver."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future

from trainwire._control.background import in_background
from trainwire._control.courier import Courier
from trainwire._control.crew import Crew
from trainwire._control.keeper import Keeper
from trainwire._net.explain.words import ranks
from trainwire._storage.checkpoints import Checkpoints
from trainwire._storage.index import Entry
from trainwire._worker.agent import HostAgent
from trainwire._worker.events import Fetch, ListCheckpoints, Meet, NextCall


class Desk:
    def __init__(
        self, crew: Crew, keeper: Keeper, courier: Courier, checkpoints: Checkpoints, inboxes: Mapping[int, str]
    ) -> None:
        """`inboxes`: by host, a folder for the checkpoints that it is sent."""
        self.idle: dict[int, tuple[int, NextCall]] = {}  # a WorkerGroup's ranks, with their questions
        self._crew = crew
        self._keeper = keeper
        self._courier = courier
        self._checkpoints = checkpoints
        self._inboxes = inboxes
        self._size = len(crew.host_of_rank)
        self._returned: set[int] = set()
        self._meeting: dict[int, tuple[int, Meet]] = {}
        self._listings: list[tuple[int, int, ListCheckpoints]] = []
        self._copies: dict[tuple[int, str, int], Future[str]] = {}
        self._fetches: list[tuple[int, int, Future[str]]] = []

    @property
    def has_questions(self) -> bool:
        return bool(self._meeting or self._listings or self._fetches)

    def ask(self, rank: int, number: int, question: Meet | ListCheckpoints | Fetch | NextCall) -> None:
        match question:
            case Meet():
                self._meeting[rank] = (number, question)
            case ListCheckpoints():
                self._listings.append((rank, number, question))
            case Fetch():
                self._fetches.append((rank, number, self._copy(self._crew.host_of_rank[rank], question.name)))
            case NextCall():
                self.idle[rank] = (number, question)

    def finish(self, rank: int) -> None:
        self._returned.add(rank)

    def tick(self) -> None:
        if self._meeting and (self._returned or len(self._meeting) == self._size):
            outcome = self._outcome_of_meeting()
            while self._meeting:
                rank, (number, _) = self._meeting.popitem()
                self._crew.answer(rank, number, outcome)
        for listing in [listing for listing in self._listings if self._keeper.has_dealt_with(listing[2].reports)]:
            self._listings.remove(listing)
            store = self._checkpoints.store
            kept = [(entry.name, store.place_of(entry).path, entry.metrics) for entry in self._checkpoints.entries]
            self._crew.answer(*listing[:2], (store.place.filesystem is None, kept))
        for fetch in [fetch for fetch in self._fetches if fetch[2].done()]:
            self._fetches.remove(fetch)
            self._crew.answer(*fetch[:2], fetch[2].exception() or fetch[2].result())

    def _outcome_of_meeting(self) -> bytes | RuntimeError:
        callers = defaultdict(list)
        for rank, (_, meet) in self._meeting.items():
            callers[meet.call].append(rank)
        if self._returned:
            return RuntimeError(f"{next(iter(callers))}() cannot finish: {ranks(self._returned)} returned without it.")
        if len(callers) > 1:
            calls = " while ".join(f"{ranks(group)} called {call}()" for call, group in callers.items())
            return RuntimeError(f"The workers are out of step: {calls}.")
        return self._meeting[0][1].data

    def _copy(self, host: int, name: str) -> Future[str]:
        """One for all of a host's workers."""
        entry = next((entry for entry in self._checkpoints.entries if entry.name == name), None)

        def send() -> str:
            if entry is None:
                raise FileNotFoundError(f"The checkpoint {name} is no longer kept.")
            target = f"{self._inboxes[host]}/{secrets.token_hex(4)}"
            return self._courier.push(host, self._checkpoints.store.local_copy(entry), target)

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
                self._crew.submit(key[0], HostAgent.remove_folder, copy.result())


def _fingerprint(entry: Entry) -> int:
    """Tells apart two checkpoints that have had one name."""
    return hash(tuple(entry.files.items()))
