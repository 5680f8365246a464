"""Watches a job's progress. It warns first, and ends a job only on proof or on the user's word."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from trainwire._agent.protocol import events
from trainwire._agent.worker.heartbeat import StackDump
from trainwire._diagnosis import stuck
from trainwire._diagnosis.stuck.snapshot import place_of
from trainwire._errors import WorkerGroupError
from trainwire._run.config import FailureConfig
from trainwire._run.config.checks import spell
from trainwire._run.storage.run_directory import STUCK_FILE
from trainwire._supervisor.health.observations import Observations, render_stacks
from trainwire._supervisor.lifecycle.failures import Fault

_SILENT_S = 3.0
_RECHECK_AFTER_S = 3.0
_LONG_COLLECTIVE_S = 120.0
_PROOF_S = 10.0
_LOOK_EVERY_S = 0.5
_DEBUGGER_FILES = ("/bdb.py", "/pdb.py")
_SECONDS_OF_PROGRESS = 3  # fewer may be only the start-up's collectives, or its output

Findings = dict[int, StackDump]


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
        self,
        hosts: Sequence[str],
        config: FailureConfig,
        controls: Controls,
        *,
        output_is_progress: bool,
        ends_on_proof: bool,
    ) -> None:
        """`hosts` names each rank's. Without `ends_on_proof`, only the user's `hang_timeout_s` fails the job."""
        self.now = self.progress_at = 0.0
        self.reports: Counter[int] = Counter()
        self.wants_stacks = False  # set it to have every rank's stack noted
        self._seen = Observations(hosts)
        self._config = config
        self._controls = controls
        self._output_is_progress = output_is_progress
        self._ends_on_proof = ends_on_proof
        self._heard_at: dict[int, float] = {}
        self._idle: Collection[int] = ()
        self._worked_at = 0.0  # unlike `progress_at`, a rank's end or an excuse does not move it
        self._outage_at = self._look_at = 0.0
        self._links_at, self._link_fault = -1.0, ""
        self._active_seconds: set[int] = set()
        self._warn_after: dict[tuple[frozenset[str], bool], float] = {}
        self._stuck_since: float | None = None  # while the last verdict stands
        self._is_examining = False
        self._debugged: set[int] = set()

    @property
    def has_stepped(self) -> bool:
        return bool(self.reports) or len(self._active_seconds) >= _SECONDS_OF_PROGRESS

    @property
    def stuck_ranks(self) -> frozenset[int]:
        """Those that have long waited for their peers. Without proof that nothing is in flight, it takes longer."""
        return frozenset(
            rank
            for rank, beat in enumerate(self._seen.heartbeats)
            if beat.blocked_s >= _PROOF_S or (beat.waits_in and beat.still_s >= _LONG_COLLECTIVE_S)
        )

    @property
    def have_all_ended(self) -> bool:
        return len(self._seen.ends) == len(self._seen.hosts)

    @property
    def has_rank_in_debugger(self) -> bool:
        return bool(self._debugged - self._seen.ends.keys())

    def forget_end(self, rank: int) -> None:
        self._seen.ends.pop(rank, None)

    def place_of(self, rank: int) -> str:
        return place_of(self._seen.heartbeats[rank].frames)

    def hear(self, rank: int, event: events.Event) -> None:
        """A rank's end is `Returned`, `Raised` or `Exited`."""
        last = self._seen.heartbeats[rank]
        if isinstance(event, events.Output):
            if self._output_is_progress and last.collectives is None:
                self._note_activity(rank)  # such a job gives no other sign
            return
        self._seen.hear(rank, event)
        self._heard_at[rank] = self.now
        if isinstance(event, events.Heartbeat):
            is_debugged = any(frame.file.endswith(_DEBUGGER_FILES) for frame in event.frames)
            (self._debugged.add if is_debugged else self._debugged.discard)(rank)
            if (event.collectives, event.bytes_stored) != (last.collectives, last.bytes_stored):
                self._note_activity(rank)
        elif not isinstance(event, events.Recorded | events.Stepped):
            self.progress_at = self.now

    def hear_report(self, rank: int) -> None:
        self.progress_at = self._worked_at = self.now
        self.reports[rank] += 1

    def hear_links(self, fault: str) -> None:
        """What a check of the links found: empty if all that the job uses work."""
        self._links_at, self._link_fault = self.now, fault

    def explain_crash(self, names_deaths: bool = True) -> None:
        """Once a job that failed by itself has sent its last. It notes a verdict if that says more than the error."""
        found = self._snapshot(self._seen.states_at_crash(), self.now - self._worked_at, has_crashed=True)
        verdict = stuck.analyse(found)
        occasions = {one.records.occasion for one in found.ranks if one.records}
        if verdict.cause == "dead":
            first = found.ranks[verdict.ranks[0]]
            is_news = names_deaths and first.state == "dead" and bool(first.frames) and len(found.ranks) > 1
        else:
            is_news = verdict.is_certain or (verdict.cause != "unknown" and "lost-peer" in occasions)
        if is_news:
            self._note_verdict(found, verdict)

    def tick(
        self, now: float, *, idle: Collection[int] = (), is_excused: bool = False, is_in_outage: bool = False
    ) -> None:
        """`now` counts seconds from about 0. Nothing is expected of `idle` ranks, or of a job that `is_excused`.

        An outage is explained, but it has a limit of its own, so its time does not count towards failing the job.
        """
        self.now, self._idle = now, idle
        if is_excused:
            self.progress_at = now
        if is_in_outage:
            self._outage_at = now
        if now < self._look_at or self._is_examining:
            return
        self._look_at = now + _LOOK_EVERY_S
        if self.wants_stacks:
            self.wants_stacks = False
            self._examine(now - self.progress_at, lambda found: self._note_stacks(found, stuck.analyse(found)))
        elif not is_excused:
            self._check_stall()

    def _note_activity(self, rank: int) -> None:
        self.progress_at = self._worked_at = self.now
        if rank == 0 and not self.has_stepped:
            self._active_seconds.add(int(self.now))

    def _silences(self) -> dict[int, float]:
        """How long ago each rank that should be at work was last heard."""
        done = {*self._seen.ends, *self._idle}
        return {rank: self.now - at for rank, at in self._heard_at.items() if rank not in done}

    def _check_stall(self) -> None:
        stalled_s, silent = self.now - self.progress_at, self._silences()
        still = {rank: self._seen.heartbeats[rank].still_s + silent_s for rank, silent_s in silent.items()}
        if stalled_s >= _RECHECK_AFTER_S and max(still.values(), default=0) >= _RECHECK_AFTER_S - 1:
            self._controls.check_links()
        limit, warn_s = self._config.hang_timeout_s, self._config.hang_warning_s
        counted_s = min(stalled_s, self.now - self._outage_at)
        if limit and counted_s >= limit:
            headline = f"No progress for {limit:g} s ({spell('hang_timeout_s')})"
            self._examine(stalled_s, lambda found: self._fail(found, headline))
            return
        waited = max(stalled_s, *silent.values(), 0)
        if waited < warn_s:
            self._note_recovery()
            return
        # A loader with workers wakes every few seconds, so a rank that waits for it is never still for long.
        halted_s = {rank: max(seconds, self._seen.loading_s[rank]) for rank, seconds in still.items()}
        if max(halted_s.values(), default=0) < max(warn_s, _SILENT_S):
            return
        halted = [rank for rank, seconds in halted_s.items() if seconds >= warn_s / 2]
        # A pause that came and went, such as each epoch's evaluation, is mentioned again only if it grows or worsens.
        has_silent_rank = max(silent.values()) >= _SILENT_S
        places, is_cut_off = frozenset(map(self.place_of, halted)), has_silent_rank or bool(self._link_fault)
        if waited >= self._warn_after.get((places, is_cut_off), 0):
            self._warn_after[places, is_cut_off] = self._warn_after[places, False] = 3 * waited
            self._examine(waited, self._warn)
        elif self._ends_on_proof and counted_s >= warn_s + _PROOF_S / 2 and not has_silent_rank:
            found = self._snapshot(self._seen.states(self._idle, {}), stalled_s)
            if _cannot_go_on(found, max(_PROOF_S, warn_s)):
                self._fail(found, "The job cannot go on, because no rank is left to end the wait")

    def _warn(self, found: stuck.StallSnapshot) -> None:
        verdict = stuck.analyse(found)
        self._stuck_since = self.now - found.seconds
        self._note_verdict(found, verdict)
        self._note_stacks(found, verdict)

    def _note_recovery(self) -> None:
        since = self._stuck_since
        if since is not None and self._worked_at >= since + self._config.hang_warning_s:
            self._stuck_since = None
            self._controls.note("unstuck", text=f"the job goes on, after {self._worked_at - since:.0f} s")

    def _fail(self, found: stuck.StallSnapshot, headline: str) -> None:
        verdict = stuck.analyse(found)
        if self._stuck_since is None:
            self._stuck_since = self.now - found.seconds
            self._note_verdict(found, verdict)
        summary, _, stacks = render_stacks(found.ranks, verdict.ranks).partition("\n")
        error = WorkerGroupError(f"{headline}: {summary}\n{verdict.explanation}\n{stacks}".rstrip())
        self._controls.fail(Fault("hang", error, next(iter(verdict.ranks), None), verdict.host))

    def _note_verdict(self, found: stuck.StallSnapshot, verdict: stuck.StallVerdict) -> None:
        self._controls.save(STUCK_FILE, stuck.encode(found))
        text = stuck.render(verdict)
        if not found.has_crashed and self._ends_on_proof and _cannot_go_on(found, 0.001, is_link_checked=False):
            text += "\n         If that is still so in a few seconds, trainwire ends the job."
        elif not (found.has_crashed or self._config.hang_timeout_s):
            text += f"\n         To have such a job ended, set {spell('hang_timeout_s')}."
        fields = {"cause": verdict.cause, "ranks": list(verdict.ranks), "place": verdict.place}
        self._controls.note("stuck", text=text, **fields, certain=verdict.is_certain, seconds=round(found.seconds, 1))

    def _note_stacks(self, found: stuck.StallSnapshot, verdict: stuck.StallVerdict) -> None:
        listed = [
            {
                "rank": rank,
                "host": one.host,
                "state": one.state,
                "frames": [[frame.file, frame.line, frame.function] for frame in one.frames],
            }
            for rank, one in enumerate(found.ranks)
        ]
        self._controls.note("stacks", text=render_stacks(found.ranks, verdict.ranks), ranks=listed)

    def _examine(self, seconds: float, then: Callable[[stuck.StallSnapshot], None]) -> None:
        def finish(findings: Findings) -> None:
            self._is_examining = False
            then(self._snapshot(self._seen.states(self._idle, {rank: findings.get(rank) for rank in silent}), seconds))

        self._is_examining = True
        silent = [rank for rank, silent_s in self._silences().items() if silent_s >= _SILENT_S]
        self._controls.examine(silent, finish)

    def _snapshot(
        self, states: tuple[stuck.RankState, ...], seconds: float, has_crashed: bool = False
    ) -> stuck.StallSnapshot:
        link_fault = self._link_fault if self._links_at > self._worked_at else None
        return stuck.StallSnapshot(seconds=seconds, has_crashed=has_crashed, link_fault=link_fault, ranks=states)


def _cannot_go_on(found: stuck.StallSnapshot, seconds: float, is_link_checked: bool = True) -> bool:
    """True only if every rank that has not returned has waited that long for the others, with nothing in flight."""
    running = [one for one in found.ranks if one.state != "returned"]
    return (
        (
            found.link_fault == ""
            or not (is_link_checked or found.link_fault)
            or len({one.host for one in found.ranks}) == 1
        )
        and all(one.state == "waiting" and one.blocked_s >= seconds for one in running)
        and not any(one.records and one.records.has_other_threads for one in found.ranks)
    )
