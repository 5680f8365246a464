"""Watches a job's progress. It warns first, and ends a job only on proof or on the user's word."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import msgspec

from trainwire._config import FailureConfig
from trainwire._config.flags import spell
from trainwire._errors import WorkerGroupError
from trainwire._protocol import events
from trainwire._supervisor.health import stalls
from trainwire._supervisor.health.stalls import RankStatus, State
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire._worker.stacks import Finding

_SILENT_S = 3.0
_RECHECK_AFTER_S = 3.0
_PROOF_S = 10.0
_LOOK_EVERY_S = 0.5
_SECONDS_OF_PROGRESS = 3  # fewer may be only the start-up's collectives, or its output

Findings = dict[int, Finding]


@dataclass(frozen=True)
class Controls:
    """All that the detector can do. None of these may block."""

    note: Callable[..., None]  # (kind, **fields) goes into the event log
    save: Callable[[str, bytes], None]  # a file in the run directory, by name
    # Finds out why these ranks are silent, and calls back once. A rank whose host does not answer is left out.
    examine: Callable[[list[int], Callable[[Findings], None]], None]
    check_links: Callable[[], None]  # asked twice a second during a stall; the answer goes to `hear_links`
    fail: Callable[[Fault], None]


class HangDetector:
    """Progress is a report, a collective, or a checkpoint on its way. One thread at a time may call it."""

    def __init__(
        self, hosts: Sequence[str], config: FailureConfig, controls: Controls, *, is_script: bool, ends_on_proof: bool
    ) -> None:
        """`hosts` names each rank's. Without `ends_on_proof`, only the user's `hang_timeout_s` fails the job."""
        self.now = self.progress_at = 0.0
        self.reports: Counter[int] = Counter()
        self.wants_stacks = False  # set it to have every rank's stack noted
        self._hosts = hosts
        self._config = config
        self._controls = controls
        self._is_script = is_script
        self._ends_on_proof = ends_on_proof
        self._beats = dict.fromkeys(range(len(hosts)), events.Heartbeat())
        self._heard_at: dict[int, float] = {}
        self._ended: set[int] = set()
        self._look_at = 0.0
        self._links_fine_at = -math.inf
        self._active_seconds: set[int] = set()
        self._warn_after: dict[frozenset[str], float] = {}  # by where the ranks stand still
        self._is_examining = False

    @property
    def has_stepped(self) -> bool:
        return bool(self.reports) or len(self._active_seconds) >= _SECONDS_OF_PROGRESS

    def place_of(self, rank: int) -> str:
        return self._status(rank, "running").place

    def hear(self, rank: int, event: events.Event) -> None:
        """A rank's end is `Returned`, `Raised` or `Exited`."""
        last = self._beats[rank]
        if isinstance(event, events.Heartbeat):
            if (event.collectives, event.bytes_stored) != (last.collectives, last.bytes_stored):
                self._note_activity(rank)
            self._beats[rank], self._heard_at[rank] = event, self.now
        elif not isinstance(event, events.Output):
            self.progress_at = self._heard_at[rank] = self.now
            if isinstance(event, events.Returned | events.Raised | events.Exited):
                self._ended.add(rank)
        elif self._is_script and last.collectives is None:
            self._note_activity(rank)  # such a script gives no other sign

    def hear_report(self, rank: int) -> None:
        self.progress_at = self.now
        self.reports[rank] += 1

    def hear_links(self, fault: str) -> None:
        """What a check of the links found: empty if all that the job uses work."""
        self._links_fine_at = -math.inf if fault else self.now

    def explain_crash(self) -> None:
        """Once a job that failed by itself has sent its last. It notes a verdict if the ranks had disagreed."""

    def tick(self, now: float, *, idle: Collection[int] = (), is_excused: bool = False, may_fail: bool = True) -> None:
        """`now` counts seconds from about 0. Nothing is expected of `idle` ranks, or of a job that `is_excused`."""
        self.now = now
        if is_excused:
            self.progress_at = now
        if now < self._look_at or self._is_examining:
            return
        self._look_at = now + _LOOK_EVERY_S
        done = self._ended.union(idle)
        if self.wants_stacks:
            self.wants_stacks = False
            self._examine(done, self._note_stacks)
        elif not is_excused:
            self._check_stall(done, self._links_fine_at > self.progress_at, may_fail)

    def _note_activity(self, rank: int) -> None:
        self.progress_at = self.now
        if rank == 0 and not self.has_stepped:
            self._active_seconds.add(int(self.now))

    def _check_stall(self, done: Collection[int], are_links_fine: bool, may_fail: bool) -> None:
        stalled_s = self.now - self.progress_at
        silent = {rank: self.now - at for rank, at in self._heard_at.items() if rank not in done}
        still = {rank: self._beats[rank].still_s + silent_s for rank, silent_s in silent.items()}
        if stalled_s >= _RECHECK_AFTER_S and max(still.values(), default=0) >= _RECHECK_AFTER_S - 1:
            self._controls.check_links()
        limit, warn_s = self._config.hang_timeout_s, self._config.hang_warning_s
        if may_fail and limit and stalled_s >= limit:
            self._examine(
                done, lambda found: self._fail(found, f"No progress for {limit:g} s ({spell('hang_timeout_s')})")
            )
            return
        waited = max(stalled_s, *silent.values(), 0)
        stuck = [rank for rank, seconds in still.items() if seconds >= max(warn_s, _SILENT_S)]
        if not stuck or waited < warn_s:
            return
        # A pause that came and went, such as each epoch's evaluation, is mentioned again only if it grows.
        places = frozenset(self._status(rank, "running").place for rank in stuck)
        if waited >= self._warn_after.get(places, 0):
            self._warn_after[places] = 3 * waited
            self._examine(done, lambda found: self._warn(found, waited, are_links_fine))
        is_clear = max(silent.values()) < _SILENT_S and (are_links_fine or len(set(self._hosts)) == 1)
        if self._ends_on_proof and may_fail and is_clear and stalled_s >= warn_s + _PROOF_S / 2:
            found = self._statuses(done, {})
            if stalls.cannot_go_on(found, max(_PROOF_S, warn_s)):
                self._fail(found, "The job cannot go on, because no rank is left to end the wait")

    def _warn(self, found: list[RankStatus], seconds: float, are_links_fine: bool) -> None:
        network = " The network is fine." if are_links_fine else ""
        ending = "" if self._config.hang_timeout_s else f" To restart such a job, set {spell('hang_timeout_s')}."
        self._controls.note(
            "stall", text=f"no progress for {seconds:.0f} s: {stalls.summarise(found)}.{network}{ending}"
        )
        self._note_stacks(found)

    def _fail(self, found: list[RankStatus], headline: str) -> None:
        odd = next(iter(stalls.odd_ones(found)), None)
        error = WorkerGroupError(f"{headline}: {stalls.render_stacks(found)}")
        self._controls.fail(Fault("hang", error, odd.rank if odd else None, odd.host if odd else None))

    def _note_stacks(self, statuses: list[RankStatus]) -> None:
        listed = [
            {
                "rank": one.rank,
                "host": one.host,
                "state": one.state,
                "frames": [[frame.file, frame.line, frame.function] for frame in one.heartbeat.frames],
            }
            for one in statuses
        ]
        self._controls.note("stacks", text=stalls.render_stacks(statuses), ranks=listed)

    def _status(self, rank: int, state: State, frames: tuple[events.Frame, ...] | None = None) -> RankStatus:
        heartbeat = self._beats[rank] if frames is None else msgspec.structs.replace(self._beats[rank], frames=frames)
        return RankStatus(rank, self._hosts[rank], state, heartbeat, self.reports[rank])

    def _examine(self, done: Collection[int], then: Callable[[list[RankStatus]], None]) -> None:
        def finish(findings: Findings) -> None:
            self._is_examining = False
            then(self._statuses(done, findings))

        self._is_examining = True
        silent = [rank for rank, at in self._heard_at.items() if rank not in done and self.now - at >= _SILENT_S]
        self._controls.examine(silent, finish)

    def _statuses(self, done: Collection[int], findings: Findings) -> list[RankStatus]:
        def status(rank: int) -> RankStatus:
            if rank in done:
                return self._status(rank, "returned", ())
            if finding := findings.get(rank):
                return self._status(rank, "stopped" if finding.is_stopped else "holds-gil", finding.frames or None)
            return self._status(rank, "waiting" if self._beats[rank].waits_in else "running")

        return [status(rank) for rank in self._beats]
