"""Puts together, from the records that the hosts hold, the state from which this rank goes on."""

from __future__ import annotations

from typing import NamedTuple

from trainwire._agent.protocol.events import Source
from trainwire.torch._progress import plan
from trainwire.torch._progress.handover import Handover
from trainwire.torch._progress.records import Label
from trainwire.torch._progress.state import State


class Found(NamedTuple):
    state: State
    source: Source
    label: Label | None = None
    goes_back: bool = False  # the state is that after a whole step, and its mark is the one before
    buffers_after: bytes = b""  # this rank's, after the step that is to be finished


def from_memory(handover: Handover, rank: int, world_size: int, can_go_back: bool) -> Found | None:
    if not (chosen := plan.choose(handover.labels, rank, world_size, can_go_back)):
        return None
    if chosen.state.kind == "snapshot":
        return Found(handover.read(chosen.state), "snapshot", chosen.state)
    state: State = handover.read_whole(chosen.state)
    mark, updated = state.mark, state.updated
    if chosen.goes_back:
        assert state.earlier_mark
        updated = updated._replace(position=mark.position._replace(step=mark.position.step - 1))
        mark = state.earlier_mark
    own = handover.read(chosen.own) if chosen.own else mark.own
    buffers, data = handover.read(chosen.forward) if chosen.forward else (b"", b"")
    state = state._replace(mark=mark._replace(own=own, buffers=buffers or mark.buffers, data=data), updated=updated)
    after = plan.by_rank(handover.labels, "forward", updated.position.step + 1, state.world_size).get(rank)
    buffers_after = handover.read(after)[0] if after and state.is_past_mark else b""
    return Found(state, "memory", chosen.state, chosen.goes_back, buffers_after)
