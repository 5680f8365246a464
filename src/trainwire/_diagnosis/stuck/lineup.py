"""Sets the ranks' records side by side, to find what each waits in, and for whom."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trainwire._agent.protocol.records import Call, Frame, Group, Records
from trainwire._diagnosis.stuck.snapshot import RankState, StallSnapshot, place_of

DDP_GROUP = "trainwire-ddp"  # the sums of our DDP hook, which stand for all-reduces of the default group
_SETTLED_S = 2.0
_NO_RECORDS = Records("moved")


@dataclass(frozen=True, eq=False)
class Collective:
    """One that some member has not finished."""

    group: Group
    number: int
    calls: dict[int, Call]  # by rank
    missing: frozenset[int]  # the members that have not come to it

    @property
    def group_title(self) -> str:
        if self.group.description == "default_pg" or self.group.name == DDP_GROUP:
            return "the default group"
        return f'group "{self.group.name if self.group.description in ("", "undefined") else self.group.description}"'

    @property
    def title(self) -> str:
        if self.group.name == DDP_GROUP:
            return f"gradient sum {self.number}"
        return f"collective {self.number} of {self.group_title}"


@dataclass(frozen=True, eq=False)
class RankPosition:
    """Where a rank is. One that waits with no `call` is in something that was not recorded."""

    rank: int
    seen: RankState
    frames: tuple[Frame, ...]
    waits: bool = False
    call: Call | None = None
    collective: Collective | None = None
    awaited: Sequence[frozenset[int]] = field(default=())  # for each of its unfinished calls

    @property
    def records(self) -> Records:
        return self.seen.records or _NO_RECORDS

    @functools.cached_property
    def place(self) -> str:
        return place_of(self.frames)

    @property
    def op(self) -> str:
        if self.call:
            return self.call.name or self.call.op
        return (self.seen.waits_in or "wait") if self.waits else ""

    @property
    def is_training(self) -> bool:
        """Whether DDP or FSDP made its call."""
        return bool(self.call.caller) if self.call else self.op in ("backward", "DDP")

    @property
    def repeats_itself(self) -> bool:
        """Whether it has made such a call from the same place before."""
        stack = self.call.stack if self.call else 0
        return any(call.is_done and call.stack == stack for group in self.records.groups for call in group.calls)


class Lineup:
    def __init__(self, snapshot: StallSnapshot) -> None:
        self.snapshot = snapshot
        self.long_s = max(snapshot.seconds / 2, 1.0)  # what has lasted this long has lasted for most of the stall
        self._size = len(snapshot.ranks)
        self._groups = [self._groups_of(rank, seen.records) for rank, seen in enumerate(snapshot.ranks)]
        self._unfinished = [_unfinished(groups.values()) for groups in self._groups]
        self._found: dict[object, Collective | None] = {}
        self._transfers = [self._transfers_of(rank) for rank in range(self._size)]
        self.positions = [self._position(rank) for rank in range(self._size)]
        self.waiting = [position for position in self.positions if position.waits]
        self.collectives = [collective for collective in self._found.values() if collective]

    def in_state(self, *states: str) -> list[RankPosition]:
        return [one for one in self.positions if one.seen.state in states and not one.waits]

    def at(self, collective: Collective, rank: int) -> RankPosition:
        """Where a member was when it made its call."""
        position, call = self.positions[rank], collective.calls[rank]
        return RankPosition(rank, position.seen, position.records.stacks[call.stack], True, call, collective)

    def _groups_of(self, rank: int, records: Records | None) -> dict[tuple[str, str], Group]:
        # A script may number its processes in a way of its own, and then the members of a group are not known.
        if not records or records.rank not in (None, rank) or records.world_size not in (None, self._size):
            return {}
        return {(group.name, group.backend): group for group in records.groups}

    def _transfers_of(self, rank: int) -> list[Call]:
        seen = self.snapshot.ranks[rank]
        transfers = [call for _, call in self._unfinished[rank] if call.peer is not None]
        own = seen.records.transfer if seen.records and self._groups[rank] else None
        if own and (seen.waits_in == own.op or _ended_in_a_call(seen)):
            transfers.append(own)
        return [call for call in transfers if call.peer in range(self._size)]

    def _position(self, rank: int) -> RankPosition:
        seen = self.snapshot.ranks[rank]
        collectives = [
            collective
            for group, call in self._unfinished[rank]
            if call.peer is None and (collective := self._collective(group, call.number)) and rank in collective.calls
        ]
        # A GPU's calls return at once, so the main thread may come to a halt anywhere after them.
        is_on_gpu = any(group.backend != "gloo" for group, _ in self._unfinished[rank])
        has_halted = seen.state == "running" and is_on_gpu and seen.still_s >= _SETTLED_S and not seen.loading_s
        if not (seen.state == "waiting" or has_halted or _ended_in_a_call(seen)):
            return RankPosition(rank, seen, seen.frames)
        stacks = (seen.records or _NO_RECORDS).stacks
        awaited = [collective.missing for collective in collectives]
        if transfers := self._transfers[rank]:
            unmatched = [call for call in transfers if not self._is_matched(rank, call)]
            awaited.append(frozenset(call.peer for call in unmatched if call.peer is not None))
            call = (unmatched or transfers)[0]
            return RankPosition(rank, seen, stacks[call.stack], True, call, None, awaited)
        if not collectives:
            return RankPosition(rank, seen, seen.frames, True)
        # Of several, those that were begun elsewhere may be asynchronous ones that it does not wait for yet.
        here = place_of(seen.frames)
        collective = min(collectives, key=lambda one: place_of(stacks[one.calls[rank].stack]) != here)
        call = collective.calls[rank]
        return RankPosition(rank, seen, stacks[call.stack], True, call, collective, awaited)

    def _is_matched(self, rank: int, call: Call) -> bool:
        assert call.peer is not None
        return any(
            (other.peer, other.tag) == (rank, call.tag) and other.op != call.op for other in self._transfers[call.peer]
        )

    def _collective(self, group: Group, number: int) -> Collective | None:
        key = (group.name, group.backend, group.ranks, number)
        if key not in self._found:
            self._found[key] = self._line_up(group, number)
        return self._found[key]

    def _line_up(self, group: Group, number: int) -> Collective | None:
        """None for a group that reaches outside the job."""
        calls, missing = {}, set()
        for rank in self._members(group):
            own = self._groups[rank].get((group.name, group.backend))
            if not own and group.ranks and self._lacks(rank, group.name):
                return None
            made = [call for call in own.calls if call.peer is None] if own else []
            if call := next((call for call in made if call.number == number), None):
                calls[rank] = call
                # A GPU runs its calls in order, so this one may be waiting its turn.
                if not call.is_done and all(first is not call for _, first in self._unfinished[rank]):
                    missing.add(rank)
            elif not made or made[-1].number < number:
                missing.add(rank)
        return Collective(group, number, calls, frozenset(missing))

    def _members(self, group: Group) -> Iterable[int]:
        if group.description == "default_pg" or group.name == DDP_GROUP:
            return range(self._size)
        members = {rank for start, stop, step in group.ranks for rank in range(start, min(stop, self._size), step)}
        for rank, groups in enumerate(self._groups) if not members else ():
            if (group.name, group.backend) in groups:
                members.add(rank)
        return members

    def _lacks(self, rank: int, name: str) -> bool:
        records = self.snapshot.ranks[rank].records
        return bool(records and records.world_size and all(group.name != name for group in records.groups))


def sides(positions: Iterable[RankPosition]) -> list[list[RankPosition]]:
    """Ranks that do the same in the same place. Those who wait come first, and larger sides before smaller."""
    alike = defaultdict(list)
    for one in positions:
        call = one.call and (one.call.dtype, one.call.shape, one.call.peer, one.call.tag)
        alike[one.waits or one.seen.state, one.op, call, one.collective, one.place].append(one)
    return sorted(alike.values(), key=lambda side: (not side[0].waits, -len(side)))


def _unfinished(groups: Iterable[Group]) -> list[tuple[Group, Call]]:
    """The calls that are under way: any of Gloo's, and a GPU's oldest with the sends and receives that follow it."""
    calls = [(group, call) for group in groups for call in group.calls if not call.is_done]
    calls.sort(key=lambda pair: pair[1].time_ns)
    on_gpu = [pair for pair in calls if pair[0].backend != "gloo"]
    under_way = on_gpu[:1]
    for group, call in on_gpu[1:]:
        if call.peer is None or under_way[0][1].peer is None:
            break
        under_way.append((group, call))
    return [*under_way, *(pair for pair in calls if pair[0].backend == "gloo")]


def _ended_in_a_call(seen: RankState) -> bool:
    if not (records := seen.records):
        return False
    is_in_call = bool(records.transfer or _unfinished(records.groups))
    return records.occasion == "lost-peer" or (records.occasion == "aborted" and is_in_call)
