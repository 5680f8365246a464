"""The first host's watcher: it hears every host, and gives the verdicts."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any

from trainwire._agent.protocol import events
from trainwire._background import AwakeClock
from trainwire._net.explain.words import ranks
from trainwire._net.timing import TimedLink
from trainwire._run.config import FailureConfig
from trainwire._run.view.usage_log import UsageLog
from trainwire._supervisor.health.hangs import Controls, Findings, HangDetector
from trainwire._supervisor.health.speed import SpeedWatch
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire._watch import messages
from trainwire._watch.attempt import Attempt, Seat
from trainwire._watch.hosts import Hosts
from trainwire._watch.record import RunRecord

_TICK_S = 0.5
_LAST_WORDS_S = 3.0  # for the other hosts, once this one's command has ended
_RECHECK_S = 10.0


class Leader:
    def __init__(self, hosts: Hosts, link: TimedLink | None, record: RunRecord, config: FailureConfig) -> None:
        self._hosts = hosts
        self._link = link
        self._record = record
        self._note = record.note
        self._config = config
        self._clock = AwakeClock()
        self._usage = UsageLog(self._note, len(hosts.connections))
        self._attempt: Attempt | None = None
        self._attempts = 0
        self._told: set[str] = set()
        self._codes: dict[int, int | None] = {}  # of each host's command
        self._recheck_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        hearing = [asyncio.ensure_future(self._hear_host(host)) for host in range(len(self._hosts.connections))]
        try:
            while not (await asyncio.wait(hearing[:1], timeout=_TICK_S))[0]:
                self._tick()
            await asyncio.wait(hearing, timeout=_LAST_WORDS_S)
        finally:
            self._end_run()

    def _end_run(self) -> None:
        attempt, code = self._attempt, self._codes.get(0)
        if attempt:
            attempt.close(self._clock.now())
        error = attempt.summary if attempt else ""
        if failed := [host for host, its_code in self._codes.items() if its_code]:
            error = error or f"The command on {self._hosts.names[failed[0]]} ended with code {self._codes[failed[0]]}."
        has_finished = code == 0 or (attempt and attempt.has_finished)
        status = "failed" if error else "finished" if has_finished else "ended"
        self._usage.flush()
        self._record.end(status, error)

    def _tick(self) -> None:
        if attempt := self._attempt:
            if attempt.hangs and self._record.take_stacks_request():
                attempt.hangs.wants_stacks = True
            attempt.tick(self._clock.now())

    async def _hear_host(self, host: int) -> None:
        async for frame in self._hosts.connections[host].frames():
            self._hear(host, frame)
        if host not in self._codes and self._attempt:
            self._attempt.stop_watching(self._hosts.names[host])

    def _hear(self, host: int, frame: messages.Frame) -> None:
        attempt, now = self._attempt, self._clock.now()
        match frame:
            case messages.Joined() if frame.rank < frame.size:
                self._admit(frame, Seat(host, self._hosts.names[host], frame.pid))
            case messages.Heard(event=events.Usage() as usage):
                self._usage.hear(self._hosts.names[host], usage)
                if attempt and attempt.speed:
                    attempt.speed.hear_usage(self._hosts.names[host], usage, now)
            case messages.Heard() if attempt and (host, frame.pid) in attempt.rank_of:
                attempt.hear(attempt.rank_of[host, frame.pid], frame.event, now)
                if attempt.has_finished:  # Slurm and containers kill us as soon as the command ends
                    self._end_run()
            case messages.Unwatched() if attempt and (host, frame.pid) in attempt.rank_of:
                if (rank := attempt.rank_of[host, frame.pid]) not in attempt.ended:
                    attempt.stop_watching(ranks([rank]))
            case messages.CommandEnded():
                self._codes[host] = frame.code
            case _:
                self._hosts.hear_answer(host, frame)

    def _admit(self, joined: messages.Joined, seat: Seat) -> None:
        attempt, now = self._attempt, self._clock.now()
        if attempt and attempt.size != joined.size and not (joined.has_group or attempt.ended):
            return  # on another host, the real workers have begun already
        if not attempt or attempt.size != joined.size or joined.rank in attempt.ended:
            if self._record.status != "running":  # a command may run one job after another
                self._record.start(joined.size)
                self._attempts = 0
            elif attempt:
                attempt.close(now)
                self._attempts += bool(attempt.summary)  # not for processes that only started the real workers
            attempt = self._attempt = Attempt(joined.size, self._note, now)
            self._note("attempt_started", attempt=self._attempts, workers=joined.size)
        attempt.seat(joined.rank, seat)
        if len(attempt.seats) == attempt.size:
            names = [attempt.seats[rank].name for rank in range(attempt.size)]
            hangs = HangDetector(
                names, self._config, self._controls(attempt), output_is_progress=False, ends_on_proof=False
            )
            speed = SpeedWatch(names, self._note, self._told)
            speed.link = self._link
            attempt.watch(hangs, speed, now)

    def _controls(self, attempt: Attempt) -> Controls:
        async def examine(silent: list[int], then: Callable[[Findings], None]) -> None:
            pids = defaultdict(list)
            for rank in silent:
                pids[attempt.seats[rank].host].append(attempt.seats[rank].pid)
            found = await self._hosts.examine(pids)
            then({attempt.rank_of[seat]: finding for seat, finding in found.items() if seat in attempt.rank_of})

        async def check_links() -> None:
            fault = await self._hosts.check_links()
            self._recheck_at = self._clock.now() + _RECHECK_S
            if attempt.hangs:
                attempt.hangs.hear_links(fault)

        def check_links_if_due() -> None:
            if self._clock.now() >= self._recheck_at:
                self._recheck_at = float("inf")
                self._spawn(check_links())

        def fail(fault: Fault) -> None:
            if not attempt.summary:
                attempt.log_fault(fault)
                self._record.say(f"{fault.error}\nThe workers are being killed.")
                for connection in self._hosts.connections:
                    connection.send(messages.KillWorkers())

        return Controls(
            self._note, self._record.save, lambda *args: self._spawn(examine(*args)), check_links_if_due, fail
        )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)
