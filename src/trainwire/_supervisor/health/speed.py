"""Follows a job's speed in windows of whole steps, logs it, and says once if much time is lost."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from trainwire._agent.protocol.events import Heartbeat, TimeUse, Usage
from trainwire._diagnosis.speed import MAX_LISTED, MUCH, SlowVerdict, judge_speed
from trainwire._diagnosis.time_split import Observed, total
from trainwire._net.timing import TimedLink

WINDOW_S = 10.0
_SHORTEST_S = 3.0
_WINDOWS_JUDGED = 8
_STEADY_WINDOWS = 2
_MIN_ADVANCES = 3
_MIN_REPORTS = 5  # fewer are more likely epochs than steps
_LOG_EVERY = 0.05  # of the time so far
_LONGEST_GAP_S_PER_RANK = 7.5  # keeps a month of entries under 50 MB
_UNMERGED = 16


@dataclass
class _Window:
    start: float
    uses: dict[int, list[TimeUse]] = field(default_factory=lambda: defaultdict(list))
    traffic: list[float] = field(default_factory=list)  # Mbit/s
    advances: Counter[int] = field(default_factory=Counter)  # heartbeats that showed progress
    reports: Counter[int] = field(default_factory=Counter)
    loses_much_to: tuple[str, tuple[int, ...]] | None = None


class SpeedWatch:
    """A window ends only when the job moves on, so one long pause, such as an evaluation, never looks steady."""

    def __init__(self, hosts: Sequence[str], note: Callable[..., None], told: set[str]) -> None:
        """`hosts` names each rank's. `told` holds the causes that the user has heard of, and outlives an attempt."""
        self.link: TimedLink | None = None
        self._hosts = hosts
        self._note = note
        self._told = told
        self._collectives: dict[int, int | None] = {}
        self._throttled: dict[str, Sequence[str]] = {}
        self._reported: set[int] = set()
        self._has_optimizer = False
        self._open: _Window | None = None
        self._closed: deque[_Window] = deque(maxlen=_WINDOWS_JUDGED)
        self._unlogged: SlowVerdict | None = None
        self._usage_at = self._began_at = self._log_at = 0.0

    def hear_report(self, rank: int) -> None:
        self._reported.add(rank)
        if self._open:
            self._open.reports[rank] += 1

    def hear_usage(self, host: str, usage: Usage, now: float) -> None:
        self._throttled[host] = usage.throttled
        if self.link and host == self.link.source:
            since, self._usage_at = self._usage_at, now
            if self._open and since >= self._began_at - 1:
                self._open.traffic.append(max(usage.traffic.get(self.link.interface, (0.0, 0.0))) * 8 / 1e6)

    def hear_heartbeat(self, rank: int, heartbeat: Heartbeat, now: float) -> None:
        if not (use := heartbeat.time_use) or use.seconds <= 0:
            return
        if use.steps and not self._has_optimizer:  # all before was start-up
            self._has_optimizer, self._open = True, None
            self._closed.clear()
        has_advanced = self._has_advanced(rank, heartbeat, use)
        if not (window := self._open):
            if has_advanced:
                self._open, self._began_at = _Window(now), now
            return
        if now - use.seconds < self._began_at - 0.5:
            return
        window.uses[rank].append(use)
        if len(window.uses[rank]) > _UNMERGED:
            window.uses[rank] = [total(window.uses[rank])]
        window.advances[rank] += has_advanced
        is_due = now - window.start >= WINDOW_S and window.advances[rank] >= _MIN_ADVANCES
        if has_advanced and is_due and len(window.uses) == len(self._hosts):
            self._open = _Window(now)
            self._close(window, now)

    def skip_window(self) -> None:
        self._open = None

    def finish(self, now: float) -> None:
        """Logs the last verdict. The window in which a job ends or hangs counts only if there is no other."""
        window, self._open = self._open, None
        if self._unlogged:
            self._log(self._unlogged, now)
        elif window and not self._closed and self._is_enough(window, now):
            self._log(self._judge([window]), now)

    def _is_enough(self, window: _Window, now: float) -> bool:
        is_whole = len(window.uses) == len(self._hosts)
        return is_whole and now - window.start >= _SHORTEST_S and max(window.advances.values()) > 1

    def _log(self, verdict: SlowVerdict, now: float) -> None:
        self._note("steps", **verdict.fields())
        self._unlogged = None
        longest_s = _LONGEST_GAP_S_PER_RANK * min(max(len(self._hosts), 16), MAX_LISTED)
        self._log_at = now + min(_LOG_EVERY * (now - self._began_at), longest_s)

    def _has_advanced(self, rank: int, heartbeat: Heartbeat, use: TimeUse) -> bool:
        before, self._collectives[rank] = self._collectives.get(rank), heartbeat.collectives
        has_reported = rank in self._reported
        self._reported.discard(rank)
        if self._has_optimizer:
            return use.steps > 0
        return has_reported or before not in (None, heartbeat.collectives)

    def _close(self, window: _Window, now: float) -> None:
        window.uses = {rank: [total(uses)] for rank, uses in window.uses.items()}
        window.loses_much_to = _main_loss(self._judge([window]))
        self._closed.append(window)
        verdict = self._unlogged = self._judge(self._closed)
        loss, cause = _main_loss(verdict), verdict.cause
        is_steady = loss and sum(one.loses_much_to == loss for one in self._closed) >= _STEADY_WINDOWS
        is_news = bool(is_steady) and cause.kind not in self._told
        if now >= self._log_at or is_news:
            self._log(verdict, now)
        if is_news:
            self._told.add(cause.kind)
            if cause.ranks:
                rank = cause.ranks[0]
                self._note("straggler", text=verdict.text(), cause=cause.kind, rank=rank, host=self._hosts[rank])
            else:
                self._note("slow", text=verdict.text(), cause=cause.kind)

    def _judge(self, windows: Sequence[_Window]) -> SlowVerdict:
        uses = [total([use for window in windows for use in window.uses[rank]]) for rank in range(len(self._hosts))]
        reports = sum((window.reports for window in windows), Counter[int]())
        if not self._has_optimizer and max(reports.values(), default=0) >= _MIN_REPORTS * len(windows):
            uses = [replace(use, steps=reports[rank]) for rank, use in enumerate(uses)]
        return judge_speed(Observed(self._hosts, uses, self._link_in_use(windows), self._throttled))

    def _link_in_use(self, windows: Sequence[_Window]) -> TimedLink | None:
        if not (link := self.link):
            return None
        traffic = [mbit for window in windows for mbit in window.traffic]
        return link._replace(mbit_in_use=statistics.fmean(traffic) if traffic else None)


def _main_loss(verdict: SlowVerdict) -> tuple[str, tuple[int, ...]] | None:
    cause = verdict.cause
    if cause.loss < MUCH or not cause.is_avoidable:
        return None
    if cause.kind == "network" and (verdict.one_host_speed or 0) < 1:
        return None  # more hosts still help, and nothing shows what to change
    return cause.kind, tuple(sorted(cause.ranks)[:1])
