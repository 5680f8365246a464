"""Tells the ranks what each host holds, and brings each the records that it needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from trainwire._agent.worker.specs import WorkerSpec
from trainwire._agent.worker.threads import Latch
from trainwire.torch._progress.peers import Address, Mirror, Server, fetching
from trainwire.torch._progress.records import HeldRecords, Label, Records, body_of, file_reader
from trainwire.torch._progress.team import Team


class _Member(msgspec.Struct, frozen=True, array_like=True):
    host: int
    address: Address | None
    labels: list[Label]  # only from a host's first rank
    reached: tuple[int, int]


class Handover:
    """Making one waits for every rank."""

    def __init__(self, spec: WorkerSpec, team: Team, held: HeldRecords, records: Records) -> None:
        self._rank = team.rank
        self._host = spec.node_rank
        self._held = held
        self._records = records
        self._whole: tuple[Label, Any] | None = None
        self._has_whole = Latch()
        self._server = None
        if spec.node_count > 1 and team.size > 1:
            self._server = Server(spec, held, records)
            self._server.pass_on = self._pass_on
        labels = list(held.inherited) if spec.local_rank == 0 else []
        own = _Member(self._host, self._server.address if self._server else None, labels, held.reached)
        self._members = team.gather(own, _Member)
        self._ranks_on: dict[int, list[int]] = defaultdict(list)
        self._holders: dict[Label, list[int]] = defaultdict(list)
        for rank, member in enumerate(self._members):
            self._ranks_on[member.host].append(rank)
            for label in member.labels:
                self._holders[label].append(rank)

    @property
    def labels(self) -> list[Label]:
        return list(self._holders)

    @property
    def reached(self) -> int | None:
        """The furthest step that the last attempt began, if any host knows."""
        attempt, step = max(member.reached for member in self._members)
        return step if attempt >= 0 else None

    def read(self, label: Label) -> Any:
        if label in self._held.inherited:
            return self._records.read(file_reader(self._held.inherited[label]))
        return self._fetch(self._holders[label][0], label)

    def read_whole(self, newest: Label) -> Any:
        """Any copy of that state will do. It crosses the network only to hosts that have none, and once to each."""
        copies = [label for label in self._holders if _is_same_state(label, newest)]
        if here := next((label for label in copies if label in self._held.inherited), None):
            return self.read(here)
        first = self._ranks_on[self._host][0]
        if self._rank != first:
            return self._fetch(first, newest)
        label = copies[self._host % len(copies)]
        self._whole = (label, self.read(label))
        self._has_whole.set()
        return self._whole[1]

    def open_mirror(self) -> Mirror | None:
        """To a rank on the next host, if there is one."""
        hosts = sorted(self._ranks_on)
        there = self._ranks_on[hosts[(hosts.index(self._host) + 1) % len(hosts)]]
        address = self._members[there[self._ranks_on[self._host].index(self._rank) % len(there)]].address
        return Mirror(address, self._records.key) if address else None

    def close(self) -> None:
        """Once every rank has what it needs."""
        self._whole = None
        if self._server:
            self._server.stop_listening()

    def _fetch(self, rank: int, label: Label) -> Any:
        address = self._members[rank].address
        assert address
        with fetching(address, label, self._records.key) as read_into:
            return self._records.read(read_into)

    def _pass_on(self) -> Iterator[Any]:
        self._has_whole.wait()
        assert self._whole
        label, state = self._whole
        packed = self._records.pack(state)
        yield self._records.front(label, packed)
        yield from body_of(packed)


def _is_same_state(one: Label, other: Label) -> bool:
    return all(
        getattr(one, name) == getattr(other, name) for name in ("kind", "world_size", "step", "updates", "earlier_step")
    )
