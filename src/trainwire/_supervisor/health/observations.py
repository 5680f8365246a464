"""The latest that was heard of each rank, and where that says it stands."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from trainwire._agent.protocol import events
from trainwire._agent.protocol.records import Frame, Records
from trainwire._agent.worker.heartbeat import StackDump
from trainwire._boot._trainwire_activity import DATA, WAIT
from trainwire._diagnosis.stuck.snapshot import RankState, State, place_of
from trainwire._net.explain.words import listing, ranks

_FORMS_GROUP = ("init_process_group", "_new_process_group_helper", "_create_c10d_store")
_ENDS: dict[str, State] = {"returned": "returned", "raised": "raised", "lost-peer": "raised"}
_MAX_GROUPS = 6


class Observations:
    def __init__(self, hosts: Sequence[str]) -> None:
        self.hosts = hosts
        self.heartbeats = [events.Heartbeat()] * len(hosts)
        self.ends: dict[int, State] = {}
        self._records: dict[int, Records] = {}
        self.loading_s: dict[int, float] = defaultdict(float)
        self._deaths: dict[int, events.Exited | None] = {}  # in the order heard; None if it is not known how
        self._had_group: set[int] = set()

    def hear(self, rank: int, event: events.Event) -> None:
        match event:
            case events.Heartbeat():
                self.heartbeats[rank] = event
                if event.collectives is not None:
                    self._had_group.add(rank)
                if event.time_use and _did_only(DATA, event):
                    self.loading_s[rank] += event.time_use.seconds
                else:
                    self.loading_s[rank] = 0.0
            case events.Recorded(records) if records.occasion == "moved":
                self._records.pop(rank, None)
            case events.Recorded(records):
                self._records[rank] = records
                if records.occasion in _ENDS:
                    self.ends[rank] = _ENDS[records.occasion]
            case events.Returned():
                self.ends[rank] = "returned"
            case events.Raised(traceback=""):  # under another launcher, how a process died may not be known
                self.ends[rank], self._deaths[rank] = "dead", None
            case events.Raised():
                self.ends[rank] = "raised"
            case events.Exited(code):
                self.ends.setdefault(rank, "dead" if code else "returned")
                if code:
                    self._deaths[rank] = event
                if code > 0 and self.ends[rank] == "returned":  # exit handlers cannot tell `sys.exit(1)` from a return
                    self.ends[rank] = "dead"

    def states(self, idle: Collection[int], findings: Mapping[int, StackDump | None]) -> tuple[RankState, ...]:
        """`findings` has an entry for each silent rank, which is None if its host did not answer."""
        ends: dict[int, State] = {**dict.fromkeys(idle, "returned"), **self.ends}
        return tuple(self._state(rank, ends.get(rank), findings) for rank in range(len(self.hosts)))

    def states_at_crash(self) -> tuple[RankState, ...]:
        """A launcher ends the rest once one rank has failed, so those count as they were last seen."""
        ends = dict(self.ends)
        for order, (rank, death) in enumerate(self._deaths.items()):
            if ends[rank] == "dead" and (order > 0 or (death and death.code == -signal.SIGTERM)):
                del ends[rank]
        for rank in self._had_group - ends.keys():
            if self.heartbeats[rank].collectives is None:  # it has destroyed its group
                ends[rank] = "returned"
        return tuple(self._state(rank, ends.get(rank), {}) for rank in range(len(self.hosts)))

    def _state(self, rank: int, end: State | None, findings: Mapping[int, StackDump | None]) -> RankState:
        host, beat, records = self.hosts[rank], self.heartbeats[rank], self._records.get(rank)
        frames = beat.frames
        if records and records.occasion in ("raised", "lost-peer", "aborted"):
            frames = records.stacks[0]
        if end:
            death = self._deaths.get(rank) or events.Exited(0, False)
            frames = () if end == "returned" else frames
            return RankState(
                host, end, frames, exit_code=death.code, out_of_memory=death.out_of_memory, records=records
            )
        if rank in findings:
            if not (finding := findings[rank]):
                return RankState(host, "unreachable", frames, records=records)
            state: State = "stopped" if finding.is_stopped else "holds-gil"
            return RankState(host, state, finding.frames or frames, records=records)
        waits_in = _waits_in(beat)
        state = "waiting" if waits_in else "running"
        times = (beat.still_s, beat.blocked_s, self.loading_s[rank])
        return RankState(host, state, frames, records, waits_in, *times, loader_frames=beat.loader_frames)


def _waits_in(heartbeat: events.Heartbeat) -> str:
    """Beside the collectives, PyTorch waits for peers while it forms a group, and on the handle of a call."""
    if heartbeat.waits_in:
        return heartbeat.waits_in
    if any(frame.function in _FORMS_GROUP and not frame.is_users for frame in heartbeat.frames):
        return "forming a group"
    return "wait" if _did_only(WAIT, heartbeat) else ""


def _did_only(activity: str, heartbeat: events.Heartbeat) -> bool:
    use = heartbeat.time_use
    return use is not None and {*use.awake, *use.asleep} == {activity}


# Says where each rank stands, with its stack: pure functions.


def render_stacks(states: Sequence[RankState], blamed: Collection[int]) -> str:
    """It begins as in: ranks 0-2 wait in all_reduce at train.py:41; rank 3 on node2 is in data.py:17."""
    groups = _groups(states)
    shown = groups if len(groups) <= _MAX_GROUPS else [*groups[: _MAX_GROUPS // 2], *groups[-_MAX_GROUPS // 2 :]]
    sentences = [_sentence(group, states, with_hosts=group[0] in blamed) for group in shown]
    if len(groups) > len(shown):
        sentences.append(f"{len(groups) - len(shown)} more groups are elsewhere")
    stacks = [
        "\n".join([f"{ranks(group)}:", *map(_frame_line, states[group[0]].frames)])
        for group in shown
        if states[group[0]].frames
    ]
    return "\n".join(["; ".join(sentences), *stacks])


def _groups(states: Sequence[RankState]) -> list[list[int]]:
    """Those who wait first, and larger ones before smaller."""
    groups = defaultdict(list)
    for rank, one in enumerate(states):
        lines = tuple((frame.file.rpartition("/")[2], frame.line) for frame in one.frames if frame.is_users)
        groups[one.state, lines, one.waits_in].append(rank)
    return sorted(groups.values(), key=lambda group: (states[group[0]].state != "waiting", -len(group)))


def _sentence(group: Sequence[int], states: Sequence[RankState], with_hosts: bool) -> str:
    first, who = states[group[0]], ranks(group)
    if with_hosts:
        who += f" on {listing(list(dict.fromkeys(states[rank].host for rank in group)))}"
    s, be, have = ("s", "is", "has") if len(group) == 1 else ("", "are", "have")
    place = place_of(first.frames)
    at, last_seen = (f" at {place}", f", last seen at {place}") if place else ("", "")
    what = {
        "waiting": f"wait{s} in {first.waits_in}{at}",
        "running": f"{be} in {place or 'start-up'}",
        "stopped": f"{be} stopped by a signal or a debugger{last_seen}",
        "holds-gil": f"hold{s} the GIL{at}",
        "unreachable": f"{be} silent{last_seen}",
        "returned": f"{have} returned",
        "raised": f"{have} raised an error{at}",
        "dead": f"{have} died{last_seen}",
    }
    return f"{who} {what[first.state]}"


def _frame_line(frame: Frame) -> str:
    return f'  File "{frame.file}", line {frame.line}, in {frame.function}'
