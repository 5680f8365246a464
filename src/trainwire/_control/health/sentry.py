"""Watches an attempt's progress. It warns first, and ends an attempt only on proof or on the user's word."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Collection

import msgspec

from trainwire._config.flags import spell
from trainwire._control.crew import SILENT_HOST_S, Crew
from trainwire._control.health import stalls
from trainwire._control.health.links import LinkWatch
from trainwire._control.health.pace import WINDOW_S, Pace, skipped_call
from trainwire._control.health.stalls import Standing, State
from trainwire._control.ledger import Ledger, Row
from trainwire._control.policy import Fault
from trainwire._control.setting import Setting
from trainwire._errors import WorkerGroupError
from trainwire._net.explain.words import count, ranks
from trainwire._storage.run_directory import STACKS_REQUEST_FILE
from trainwire._worker import events
from trainwire._worker.agent import HostAgent

_SILENT_S = 3.0
_RECHECK_AFTER_S = 3.0
_PROOF_S = 10.0
_LOOK_EVERY_S = 0.5
_MISALIGNED = "A checkpoint joins the nth report of each rank, so call report() equally often on all."


class Sentry:
    """Progress is a report, a collective, or a checkpoint on its way. Times are the watch's awake seconds."""

    def __init__(self, setting: Setting, crew: Crew, links: LinkWatch) -> None:
        self._setting = setting
        self._config = setting.config.failure_config
        self._crew = crew
        self._links = links
        self._pulses = dict.fromkeys(range(len(crew.host_of_rank)), events.Pulse())
        self._heard_at: dict[int, float] = {}
        self._pace = Pace()
        self._now = self._progress_at = self._look_at = self._window_at = 0.0
        self._warn_after: dict[frozenset[str], float] = {}  # by where the ranks stand still
        self._rows = deque([Row(-1)], maxlen=3)
        self._reports: Counter[int] = Counter()
        self._oldest_checkpoint = (-1, 0.0)
        self._told_of_reports = False

    def hear(self, rank: int, event: events.Event) -> None:
        if isinstance(event, events.Pulse):
            last = self._pulses[rank]
            if (event.collectives, event.bytes_stored) != (last.collectives, last.bytes_stored):
                self._progress_at = self._now
            self._pulses[rank], self._heard_at[rank] = event, self._now
            self._pace.hear_pulse(rank, event)
        elif not isinstance(event, events.Output):
            self._progress_at = self._heard_at[rank] = self._now
        elif self._setting.job.is_script and self._pulses[rank].collectives is None:
            self._progress_at = self._now  # such a script gives no other sign

    def hear_report(self, rank: int) -> None:
        self._progress_at = self._now
        self._reports[rank] += 1

    def hear_row(self, row: Row) -> None:
        self._rows.append(row)
        if not self._told_of_reports and (skipped := skipped_call(self._rows)):
            self._tell_of_reports(*skipped)

    def tick(self, now: float, is_excused: bool, done: Collection[int], ledger: Ledger) -> None:
        """`is_excused`: something else explains a lack of progress, and has a deadline of its own."""
        self._now = now
        if is_excused:
            self._progress_at = now
        if now < self._look_at:
            return
        self._look_at = now + _LOOK_EVERY_S
        self._answer_request_for_stacks(done)
        if not is_excused:
            self._check_stall(done)
            self._check_checkpoints(ledger)
        if now >= self._window_at + WINDOW_S:
            self._window_at = now
            if (slow := self._pace.end_window(self._reports)) and not done:
                host = self._crew.name_of_rank(slow.rank)
                text = f"rank {slow.rank} on {host} is steadily slower than the rest: {slow.evidence}"
                self._setting.recorder.announce("straggler", text, rank=slow.rank, host=host)

    def check_report_counts(self) -> None:
        """At the end of an attempt that stored checkpoints."""
        made = [self._reports[rank] for rank in self._pulses]
        if min(made) < max(made) and not self._told_of_reports:
            fewest = [rank for rank, reports in enumerate(made) if reports == min(made)]
            self._tell_of_reports(fewest, f"made {count(min(made), 'report')} against {max(made)}")

    def _check_stall(self, done: Collection[int]) -> None:
        stalled_s = self._now - self._progress_at
        silent = {rank: self._now - at for rank, at in self._heard_at.items() if rank not in done}
        still = {rank: self._pulses[rank].still_s + silent_s for rank, silent_s in silent.items()}
        if stalled_s >= _RECHECK_AFTER_S and max(still.values(), default=0) >= _RECHECK_AFTER_S - 1:
            self._links.check_if_due()
        limit, warn_s = self._config.hang_timeout_s, self._config.hang_warning_s
        if limit and stalled_s >= limit:
            raise self._hang(self._standings(done), f"No progress for {limit:g} s ({spell('hang_timeout_s')})")
        waited = max(stalled_s, *silent.values(), 0)
        stuck = [rank for rank, seconds in still.items() if seconds >= max(warn_s, _SILENT_S)]
        if not stuck or waited < warn_s:
            return
        # A pause that came and went, such as each epoch's evaluation, is mentioned again only if it grows.
        places = frozenset(self._standing(rank, "running").place for rank in stuck)
        if waited >= self._warn_after.get(places, 0):
            self._warn_after[places] = 3 * waited
            self._warn(self._standings(done), waited)
        if all(silent_s < _SILENT_S for silent_s in silent.values()) and stalled_s >= warn_s + _PROOF_S / 2:
            standings = self._standings(done)
            if stalls.cannot_go_on(standings, max(_PROOF_S, warn_s)):
                raise self._hang(standings, "The job cannot go on, because no rank is left to end the wait")

    def _warn(self, standings: list[Standing], seconds: float) -> None:
        self._links.check()
        network = " The network is fine." if self._links.has_links else ""
        ending = "" if self._config.hang_timeout_s else f" To restart such a job, set {spell('hang_timeout_s')}."
        text = f"no progress for {seconds:.0f} s: {stalls.summarise(standings)}.{network}{ending}"
        self._setting.recorder.announce("stall", text)
        self._note_stacks(standings)

    def _hang(self, standings: list[Standing], headline: str) -> Fault:
        self._links.check()
        odd = next(iter(stalls.odd_ones(standings)), None)
        error = WorkerGroupError(f"{headline}: {stalls.render_stacks(standings)}")
        return Fault("hang", error, odd.rank if odd else None, odd.host if odd else None)

    def _check_checkpoints(self, ledger: Ledger) -> None:
        """While the job moves on, a rank that does not report holds every checkpoint back."""
        oldest = min(ledger.checkpoints, default=-1)
        if oldest != self._oldest_checkpoint[0]:
            self._oldest_checkpoint = (oldest, self._now)
        since = self._oldest_checkpoint[1]
        if oldest < 0 or self._told_of_reports or self._progress_at - since < self._config.hang_warning_s:
            return
        if behind := [rank for rank, made in ledger.made.items() if made <= oldest]:
            made, most = count(ledger.made[behind[0]], "report"), max(ledger.made.values())
            place = self._standing(behind[0], "running").place
            self._tell_of_reports(behind, f"made {made} against {most}, and holds a checkpoint back; it is in {place}")

    def _tell_of_reports(self, late: list[int], what: str) -> None:
        self._told_of_reports = True
        hosts = self._crew.names.of(self._crew.host_of_rank[rank] for rank in late)
        self._setting.recorder.announce("stall", f"{ranks(late)} on {hosts} {what}. {_MISALIGNED}")

    def _answer_request_for_stacks(self, done: Collection[int]) -> None:
        request = self._setting.run.path / STACKS_REQUEST_FILE
        if request.exists():
            request.unlink(missing_ok=True)
            self._note_stacks(self._standings(done))

    def _note_stacks(self, standings: list[Standing]) -> None:
        listed = [
            {
                "rank": one.rank,
                "host": one.host,
                "state": one.state,
                "frames": [[frame.file, frame.line, frame.function] for frame in one.pulse.frames],
            }
            for one in standings
        ]
        self._setting.recorder.note("stacks", text=stalls.render_stacks(standings), ranks=listed)

    def _standing(self, rank: int, state: State, frames: tuple[events.Frame, ...] | None = None) -> Standing:
        pulse = self._pulses[rank] if frames is None else msgspec.structs.replace(self._pulses[rank], frames=frames)
        return Standing(rank, self._crew.name_of_rank(rank), state, pulse, self._reports[rank])

    def _standings(self, done: Collection[int]) -> list[Standing]:
        silent = defaultdict(list)
        for rank, at in self._heard_at.items():
            if rank not in done and self._now - at >= _SILENT_S:
                silent[self._crew.host_of_rank[rank]].append(rank)
        calls = {host: self._crew.submit(host, HostAgent.examine, group) for host, group in silent.items()}
        findings = {
            rank: f
            for on_host in self._crew.gather(calls, "send stacks", SILENT_HOST_S).values()
            for rank, f in on_host.items()
        }

        def standing(rank: int) -> Standing:
            if rank in done:
                return self._standing(rank, "returned", ())
            if finding := findings.get(rank):
                return self._standing(rank, "stopped" if finding.is_stopped else "holds-gil", finding.frames or None)
            return self._standing(rank, "waiting" if self._pulses[rank].waits_in else "running")

        return [standing(rank) for rank in self._pulses]
