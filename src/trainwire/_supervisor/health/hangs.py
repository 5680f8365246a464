"""Watches an attempt's progress. It warns first, and ends an attempt only on proof or on the user's word."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection

import msgspec

from trainwire._background import Spawn
from trainwire._config.flags import spell
from trainwire._errors import WorkerGroupError
from trainwire._net.explain.words import count, ranks
from trainwire._protocol import events
from trainwire._protocol.requests import Examine
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.checkpoints.aligner import ReportAligner, Row
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.health import stalls
from trainwire._supervisor.health.pace import WINDOW_S, Pace, skipped_call
from trainwire._supervisor.health.stalls import RankStatus, State
from trainwire._supervisor.lifecycle import messages
from trainwire._supervisor.lifecycle import state as lifecycle
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire._worker.stacks import Finding

_SILENT_S = 3.0
_RECHECK_AFTER_S = 3.0
_PROOF_S = 10.0
_LOOK_EVERY_S = 0.5
_SECONDS_OF_PROGRESS = 3  # fewer may be only the start-up's collectives, or its output
_MISALIGNED = "A checkpoint joins the nth report of each rank, so call report() equally often on all."


class HangDetector:
    """Progress is a report, a collective, or a checkpoint on its way. Times are the loop's awake seconds."""

    def __init__(self, context: RunContext, agents: Agents, spawn: Spawn, post: Callable[[object], None]) -> None:
        self.now = 0.0
        self._is_script = context.job.is_script
        self._config = context.config.failure_config
        self._recorder = context.recorder
        self._agents = agents
        self._spawn = spawn
        self._post = post
        self._beats = dict.fromkeys(range(len(agents.host_of_rank)), events.Heartbeat())
        self._heard_at: dict[int, float] = {}
        self._pace = Pace()
        self._progress_at = self._look_at = self._window_at = 0.0
        self._active_seconds: set[int] = set()
        self._warn_after: dict[frozenset[str], float] = {}  # by where the ranks stand still
        self._rows = deque([Row(-1)], maxlen=3)
        self._reports: Counter[int] = Counter()
        self._oldest_checkpoint = (-1, 0.0)
        self._told_of_reports = self._is_examining = False

    @property
    def has_stepped(self) -> bool:
        return bool(self._reports) or len(self._active_seconds) >= _SECONDS_OF_PROGRESS

    def hear(self, rank: int, event: events.Event) -> None:
        last = self._beats[rank]
        if isinstance(event, events.Heartbeat):
            if (event.collectives, event.bytes_stored) != (last.collectives, last.bytes_stored):
                self._note_activity(rank)
            self._beats[rank], self._heard_at[rank] = event, self.now
            self._pace.hear_heartbeat(rank, event)
        elif not isinstance(event, events.Output):
            self._progress_at = self._heard_at[rank] = self.now
        elif self._is_script and last.collectives is None:
            self._note_activity(rank)  # such a script gives no other sign

    def hear_report(self, rank: int) -> None:
        self._progress_at = self.now
        self._reports[rank] += 1

    def hear_row(self, row: Row) -> None:
        self._rows.append(row)
        if not self._told_of_reports and (skipped := skipped_call(self._rows)):
            self._tell_of_reports(*skipped)

    def tick(self, run: lifecycle.State, is_moving_files: bool, done: Collection[int], aligner: ReportAligner) -> None:
        # These explain a lack of progress, and have deadlines of their own.
        is_excused = is_moving_files or run.is_in_outage or len(run.connected) < run.size
        if is_excused:
            self._progress_at = self.now
        if self.now < self._look_at or self._is_examining:
            return
        self._look_at = self.now + _LOOK_EVERY_S
        if self._recorder.wants_stacks:
            self._recorder.wants_stacks = False
            self._examine(done, self._note_stacks)
        elif not is_excused:
            self._check_stall(done, run.links_fine_at > self._progress_at, may_fail=run.now >= run.retry_until)
            self._check_checkpoints(aligner)
        if self.now >= self._window_at + WINDOW_S:
            self._window_at = self.now
            if (slow := self._pace.end_window(self._reports)) and not done:
                host = self._agents.name_of_rank(slow.rank)
                text = f"rank {slow.rank} on {host} is steadily slower than the rest: {slow.evidence}"
                self._recorder.note("straggler", text=text, rank=slow.rank, host=host)

    def check_report_counts(self) -> None:
        """At the end of an attempt that stored checkpoints."""
        made = [self._reports[rank] for rank in self._beats]
        if min(made) < max(made) and not self._told_of_reports:
            fewest = [rank for rank, reports in enumerate(made) if reports == min(made)]
            self._tell_of_reports(fewest, f"made {count(min(made), 'report')} against {max(made)}")

    def _note_activity(self, rank: int) -> None:
        self._progress_at = self.now
        if rank == 0 and not self.has_stepped:
            self._active_seconds.add(int(self.now))

    def _check_stall(self, done: Collection[int], are_links_fine: bool, may_fail: bool) -> None:
        stalled_s = self.now - self._progress_at
        silent = {rank: self.now - at for rank, at in self._heard_at.items() if rank not in done}
        still = {rank: self._beats[rank].still_s + silent_s for rank, silent_s in silent.items()}
        if stalled_s >= _RECHECK_AFTER_S and max(still.values(), default=0) >= _RECHECK_AFTER_S - 1:
            self._post(messages.Stalled())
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
        is_clear = max(silent.values()) < _SILENT_S and (are_links_fine or len(self._agents.hosts) == 1)
        if may_fail and is_clear and stalled_s >= warn_s + _PROOF_S / 2:
            found = self._statuses(done, {})
            if stalls.cannot_go_on(found, max(_PROOF_S, warn_s)):
                self._fail(found, "The job cannot go on, because no rank is left to end the wait")

    def _warn(self, found: list[RankStatus], seconds: float, are_links_fine: bool) -> None:
        network = " The network is fine." if are_links_fine else ""
        ending = "" if self._config.hang_timeout_s else f" To restart such a job, set {spell('hang_timeout_s')}."
        self._recorder.note(
            "stall", text=f"no progress for {seconds:.0f} s: {stalls.summarise(found)}.{network}{ending}"
        )
        self._note_stacks(found)

    def _fail(self, found: list[RankStatus], headline: str) -> None:
        odd = next(iter(stalls.odd_ones(found)), None)
        error = WorkerGroupError(f"{headline}: {stalls.render_stacks(found)}")
        self._post(messages.Failed(Fault("hang", error, odd.rank if odd else None, odd.host if odd else None)))

    def _check_checkpoints(self, aligner: ReportAligner) -> None:
        """While the job moves on, a rank that does not report holds every checkpoint back."""
        oldest = min(aligner.checkpoints, default=-1)
        if oldest != self._oldest_checkpoint[0]:
            self._oldest_checkpoint = (oldest, self.now)
        since = self._oldest_checkpoint[1]
        if oldest < 0 or self._told_of_reports or self._progress_at - since < self._config.hang_warning_s:
            return
        if behind := [rank for rank, made in aligner.made.items() if made <= oldest]:
            made, most = count(aligner.made[behind[0]], "report"), max(aligner.made.values())
            place = self._status(behind[0], "running").place
            self._tell_of_reports(behind, f"made {made} against {most}, and holds a checkpoint back; it is in {place}")

    def _tell_of_reports(self, late: list[int], what: str) -> None:
        self._told_of_reports = True
        hosts = self._agents.names.of(self._agents.host_of_rank[rank] for rank in late)
        self._recorder.note("stall", text=f"{ranks(late)} on {hosts} {what}. {_MISALIGNED}")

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
        self._recorder.note("stacks", text=stalls.render_stacks(statuses), ranks=listed)

    def _status(self, rank: int, state: State, frames: tuple[events.Frame, ...] | None = None) -> RankStatus:
        heartbeat = self._beats[rank] if frames is None else msgspec.structs.replace(self._beats[rank], frames=frames)
        return RankStatus(rank, self._agents.name_of_rank(rank), state, heartbeat, self._reports[rank])

    def _examine(self, done: Collection[int], then: Callable[[list[RankStatus]], None]) -> None:
        """Asks the agents why their silent workers are silent."""
        silent = defaultdict(list)
        for rank, at in self._heard_at.items():
            if rank not in done and self.now - at >= _SILENT_S:
                silent[self._agents.host_of_rank[rank]].append(rank)

        def finish(by_host: dict[int, dict[int, Finding]]) -> None:
            self._is_examining = False
            then(self._statuses(done, {rank: one for found in by_host.values() for rank, one in found.items()}))

        self._is_examining, asked = True, {host: Examine(group) for host, group in silent.items()}
        self._spawn(lambda: self._agents.call_all(asked, dict[int, Finding]), finish)

    def _statuses(self, done: Collection[int], findings: dict[int, Finding]) -> list[RankStatus]:
        def status(rank: int) -> RankStatus:
            if rank in done:
                return self._status(rank, "returned", ())
            if finding := findings.get(rank):
                return self._status(rank, "stopped" if finding.is_stopped else "holds-gil", finding.frames or None)
            return self._status(rank, "waiting" if self._beats[rank].waits_in else "running")

        return [status(rank) for rank in self._beats]
