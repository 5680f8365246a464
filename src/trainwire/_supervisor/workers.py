"""Hears an attempt's workers, and passes what they say to the log, the checkpoints and the life cycle."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import msgspec
from msgspec.structs import replace

from trainwire import _printing
from trainwire._agent.protocol import events
from trainwire._agent.protocol.events import (
    GATHER,
    Fetch,
    Fetched,
    ListCheckpoints,
    Listed,
    Meet,
    NextBatches,
    NextCall,
    Refusal,
    Value,
)
from trainwire._agent.protocol.requests import RemoveFolder
from trainwire._background import Spawn, in_background
from trainwire._errors import ControllerError
from trainwire._net.explain.words import ranks
from trainwire._run.storage.index import ANY_TRAINER, Entry
from trainwire._supervisor.agents import Agents
from trainwire._supervisor.checkpoints.saver import CheckpointSaver
from trainwire._supervisor.checkpoints.transfer import FileTransfer
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.datasets import Shards
from trainwire._supervisor.health.speed import SpeedWatch
from trainwire._supervisor.health.supervised import ReportCheck, supervised_detector
from trainwire._supervisor.health.wrong import WrongWatch
from trainwire._supervisor.launch import Launch
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.failures import CLEAN_EXIT, Failure, Fault, known_error
from trainwire._supervisor.lifecycle.state import Phase, State

_FIRST_STEP_S = 60.0


class WorkerMonitor:
    def __init__(
        self, context: RunContext, agents: Agents, attempt: int, spawn: Spawn, post: Callable[[object], None]
    ) -> None:
        self.agents = agents
        self.pids: dict[int, int] = {}
        self._context = context
        self._spawn = spawn
        self._post = post
        self._transfer = FileTransfer(agents)
        self.launch = Launch(context, agents, self._transfer, attempt)
        self.requests = WorkerRequests(agents, self._transfer, context, self._wake)
        self._recorder = context.recorder
        self._recorder.expect_hosts(len(agents.hosts))
        self._recorder.resumptions.begin_attempt()
        self._job = context.job
        self._pieces_moved = 0
        self._is_output_paused = False
        self._follow_ranks()

    def expect_ranks(self, count: int, hosts: Sequence[int], now: float) -> None:
        """Another launcher has begun a job. Unless its `hosts` are known, a rank is heard once it has been located."""
        self.agents.expect_ranks(hosts or [0] * count)
        self._follow_ranks()
        if not hosts:
            self._heard_from.clear()
        self.hangs.tick(now, is_excused=True)
        self.speed.link = self.launch.slowest_link

    def locate(self, rank: int, host: int) -> None:
        self.agents.locate(rank, host)
        self._heard_from[rank] = host
        if self._job.finds_workers:
            self.hangs.forget_end(rank)  # of the job before, heard late
            self.requests.begin(rank)
            self.launch.note_found(rank, host)

    def _follow_ranks(self) -> None:
        context, agents = self._context, self.agents
        self._heard_from = dict(enumerate(agents.host_of_rank))
        self.saver = CheckpointSaver(context, agents, self._transfer, self.launch.staging, self._wake)
        self.hangs = supervised_detector(context, agents, self._spawn, self._post)
        self.speed = SpeedWatch(agents.name_of_rank, context.recorder.note, context.slow_causes_told)
        self.wrong = WrongWatch(
            len(agents.host_of_rank), context.recorder.note, context.findings_told, self._job.is_only_watched
        )
        patience_s = context.config.failure_config.hang_warning_s
        self.report_check = ReportCheck(self.hangs, agents, context.recorder.note, patience_s)
        self.saver.on_row = self.report_check.hear_row

    def _wake(self, _: object) -> None:
        self._post(None)

    def hear(self, host: int, is_stopping: bool) -> Iterator[object]:
        """Yields events for the life cycle. Once workers are being killed, their deaths and errors are no news."""
        for rank, event in self.agents.hosts[host].agent.take_events():
            try:
                if (
                    type(event) is events.Reported and rank is not None and self._heard_from.get(rank) == host
                ):  # by far the most frequent
                    self._recorder.record_report(rank, event)
                    self.hangs.hear_report(rank)
                    self.speed.hear_report(rank)
                    self.saver.add(rank, event)
                elif isinstance(event, events.Found) and rank is not None:
                    yield m.WorkerFound(host, rank, event)
                    if self._job.finds_workers:
                        self._recorder.note("worker_started", rank=rank, host=self.agents.names[host], pid=event.pid)
                elif isinstance(event, events.CommandEnded):
                    yield m.CommandExited(host, event.code, self._recorder.last_lines(None, self.agents.names[host]))
                elif isinstance(event, events.Alone):
                    yield m.HostIsAlone(host, event)
                elif rank is not None and self._heard_from.get(rank) != host:
                    continue  # a process of an earlier attempt, or one that only started the real workers
                elif not (is_stopping and isinstance(event, events.Raised | events.Exited)):
                    yield from self._hear(rank, self.agents.names[host], event)
            except ControllerError as error:
                self.saver.give_up()
                yield m.Failed(Fault("fatal", error))

    def tend(self, state: State) -> Iterator[object]:
        is_over = state.phase is Phase.STOPPING and len(state.hosts.gone) == len(self.agents.hosts)
        self.saver.tick(bool(state.shutdown.signal), is_over)
        self.requests.tick(self.saver.first_unstored)
        self.hangs.now = state.now
        yield from self.wrong.tick(state.now, is_over=state.phase is Phase.STOPPING)
        if self.pids and _printing.is_behind() != self._is_output_paused:
            self._is_output_paused = not self._is_output_paused
            self.agents.tell(range(state.size), events.PauseOutput(self._is_output_paused))
        if state.phase in (Phase.STARTING, Phase.TRAINING, Phase.PREEMPTING, Phase.WATCHING):
            moved, self._pieces_moved = self._pieces_moved, self._transfer.pieces_moved
            is_moving = self.saver.is_sending or self.saver.is_behind or moved != self._pieces_moved
            # These explain a lack of progress, and have deadlines of their own.
            is_excused = is_moving or len(state.ranks.connected) < state.size or state.has_taken_notice
            is_excused |= self._is_output_paused or len(state.ranks.done) == state.size
            if self._job.finds_workers:  # the command may be doing something else, before or after
                is_excused |= len(state.command.found) < state.size or self.hangs.have_all_ended
            if self.hangs.has_rank_in_debugger:
                is_excused = True
                self.speed.skip_window()
            if self._recorder.wants_stacks:
                self._recorder.wants_stacks, self.hangs.wants_stacks = False, True
            is_in_outage = state.is_in_outage or state.now < state.links.retry_until
            self.hangs.tick(state.now, idle=self.requests.idle.keys(), is_excused=is_excused, is_in_outage=is_in_outage)
            self.report_check.check_checkpoints(self.saver.aligner, state.now, is_excused)
            if state.counts.failed_at is not None and self._has_stepped(state):
                yield m.Reached("stepped")

    def failure(self, rank: int | None, host: str, event: events.Raised | events.Exited) -> Failure:
        lines = self._recorder.last_lines(rank, host)
        return Failure(rank, host, event, lines, known_error(event, lines))

    def _has_stepped(self, state: State) -> bool:
        """Where an optimizer's steps can be seen, other signs of life count only if the job seems to have none."""
        seen = self._recorder.resumptions
        if seen.has_stepped or seen.had_stepped:
            return seen.has_stepped
        may_have_optimizer = self._job.finds_workers or self._job.framework.needed_module() == "torch"
        is_settled = bool(self.hangs.reports) or not may_have_optimizer or state.waited >= _FIRST_STEP_S
        return self.hangs.has_stepped and is_settled

    def _hear(self, rank: int | None, host: str, event: events.Event) -> Iterator[object]:
        if self._job.is_judged_by_exit_code and event == CLEAN_EXIT and rank in self.saver.aligner.made:
            yield from self._hear(rank, host, events.Returned(None))  # os._exit(0)
        is_found = self._job.finds_workers and rank is not None
        if not (is_found and isinstance(event, events.Loaded)):
            self._recorder.record(rank, host, event)
        if isinstance(event, events.Raised | events.Exited):
            yield (m.FoundWorkerEnded if is_found else m.WorkerEnded)(self.failure(rank, host, event))
        if isinstance(event, events.Usage):
            self.speed.hear_usage(host, event, self.hangs.now)
        if rank is None:
            return
        self.hangs.hear(rank, event)
        self.saver.hear(rank, event)
        match event:
            case events.Output():
                self.launch.nccl_log.hear(host, event.text)
            case events.Heartbeat():
                self.speed.hear_heartbeat(rank, event, self.hangs.now)
            case events.Observed():
                yield from self.wrong.hear(rank, event.observation, self.hangs.now)
            case events.Asked(number, events.Share() as share):
                self.saver.receive(rank, number, share)
            case events.Asked(number, events.AgreeOnPreemption() as question):
                yield m.Counted(rank, number, question)
            case events.Asked(number, events.NextBatches() as question) if self.launch.shards:
                self.requests.read_shard(rank, number, question, self.launch.shards)
            case events.Asked(number, events.ReadLine(text)):
                self.requests.answer_later(rank, number, self._context.recorder.prompts.ask(rank, text))
            case events.Asked(number, question):
                self.requests.ask(rank, number, question)
            case events.Unwatched():
                yield m.WorkerUnwatched(rank)
            case events.Terminated():
                yield m.WorkerTerminated(rank, time.time())
            case events.TookNotice():
                yield m.Reached("handling" if event.by_handler else "warned", rank)
            case events.Wrote():
                self._context.written_by_job.add(event.path)
            case events.Loaded():
                self.pids[rank] = event.pid
                self.speed.link = self.launch.slowest_link
                yield from [] if is_found else [m.Reached("loaded", rank)]
            case events.KeepsState():
                self._context.ranks_with_progress.add(rank)
                yield m.Reached("keeps_state", rank)
            case events.Resumed(source="start") if self.launch.cannot_resume:
                raise self.launch.cannot_resume
            case events.Saving() if self.launch.may_restart and self._context.provider.carries_files:
                self._context.job_checkpoints.hear(rank, event, self.agents, self._transfer)
            case events.Advanced():
                yield m.Reached("advanced", rank)
            case events.Connected() if not is_found:
                yield m.Reached("connected", rank)
            case events.Returned():
                self.requests.finish(rank)
                yield from [] if is_found else [m.Reached("returned", rank)]


class WorkerRequests:
    """Answers what workers ask of the driver."""

    def __init__(self, agents: Agents, transfer: FileTransfer, context: RunContext, wake: Callable[..., None]) -> None:
        self.idle: dict[int, tuple[int, NextCall]] = {}  # a WorkerGroup's ranks, with their questions
        self._agents = agents
        self._transfer = transfer
        self._checkpoints = context.run.checkpoints
        self._series_in_use = context.series_in_use
        self._note_damage = context.note_damage
        self._latest: dict[str, Future[Any]] = {}  # by series
        self._wake = wake
        self._returned: set[int] = set()
        self._at_barrier: dict[int, tuple[int, Meet]] = {}
        self._listings: list[tuple[int, int, ListCheckpoints]] = []
        self._copies: dict[tuple[int, str, int], Future[Fetched]] = {}
        self._answers: list[tuple[int, int, Future[Any]]] = []

    def ask(self, rank: int, number: int, question: object) -> None:
        match question:
            case Meet():
                self._at_barrier[rank] = (number, question)
            case ListCheckpoints(_, series) if series == ANY_TRAINER:
                entries = [entry for entry in self._checkpoints.entries if entry.series.startswith(series)]
                self.answer_later(rank, number, in_background(self._list, entries[-1:]))
            case ListCheckpoints(_, series) if series:
                self._series_in_use.add(series)
                if series not in self._latest:
                    self._latest[series] = in_background(self._list_latest_intact, series)
                self.answer_later(rank, number, self._latest[series])
            case ListCheckpoints():
                self._listings.append((rank, number, question))
            case Fetch():
                self.answer_later(rank, number, self._copy(self._agents.host_of_rank[rank], question.name))
            case NextCall():
                self.idle[rank] = (number, question)

    def read_shard(self, rank: int, number: int, question: NextBatches, shards: Shards) -> None:
        stream = shards.streams[rank, question.dataset]
        self.answer_later(rank, number, in_background(lambda: events.PackedBatches(stream.read(question))))

    def begin(self, rank: int) -> None:
        self._returned.discard(rank)

    def finish(self, rank: int) -> None:
        self._returned.add(rank)

    def tick(self, first_unstored: Callable[[int], float]) -> None:
        if self._at_barrier and (self._returned or len(self._at_barrier) == len(self._agents.host_of_rank)):
            outcome = self._outcome_of_barrier()
            while self._at_barrier:
                rank, (number, _) = self._at_barrier.popitem()
                self._agents.answer(rank, number, outcome)
        for listing in [listing for listing in self._listings if listing[2].reports <= first_unstored(listing[0])]:
            self._listings.remove(listing)
            self.answer_later(*listing[:2], in_background(self._list, self._checkpoints.of_series()))
        for answer in [answer for answer in self._answers if answer[2].done()]:
            self._answers.remove(answer)
            error = answer[2].exception()
            self._agents.answer(*answer[:2], Refusal.of(error) if error else answer[2].result())

    def answer_later(self, rank: int, number: int, answer: Future[Any]) -> None:
        self._answers.append((rank, number, answer))
        answer.add_done_callback(self._wake)

    def _list(self, entries: list[Entry]) -> Listed:
        store = self._checkpoints.store
        listed = [
            events.ListedCheckpoint(one.name, os.fsencode(store.place_of(one).path), one.metrics, one.status.name)
            for one in entries
        ]
        return Listed(store.place.filesystem is None, listed)

    def _list_latest_intact(self, series: str) -> Listed:
        self._checkpoints.latest_intact(self._note_damage, series)
        return replace(self._list(self._checkpoints.of_series(series)[-1:]), is_for_resuming=True)

    def _outcome_of_barrier(self) -> Value | Refusal:
        callers = defaultdict(list)
        for rank, (_, meet) in self._at_barrier.items():
            callers[meet.call].append(rank)
        if self._returned:
            return Refusal(f"{next(iter(callers))}() cannot finish: {ranks(self._returned)} returned without it.")
        if len(callers) > 1:
            calls = " while ".join(f"{ranks(group)} called {call}()" for call, group in callers.items())
            return Refusal(f"The workers are out of step: {calls}.")
        if GATHER in callers:
            return Value(msgspec.msgpack.encode([meet.data.plain for _, (_, meet) in sorted(self._at_barrier.items())]))
        return self._at_barrier[0][1].data

    def _copy(self, host: int, name: str) -> Future[Fetched]:
        """One for all of a host's workers."""
        entry = next((entry for entry in self._checkpoints.entries if entry.name == name), None)

        def send() -> Fetched:
            if entry is None:
                raise FileNotFoundError(f"The checkpoint {name} is no longer kept.")
            with self._checkpoints.reading(entry) as folder:
                return Fetched(os.fsencode(self._transfer.push(host, folder)))

        self._remove_stale_copies()
        key = (host, name, _fingerprint(entry) if entry else 0)
        if key not in self._copies or (self._copies[key].done() and self._copies[key].exception()):
            self._copies[key] = in_background(send)
        return self._copies[key]

    def _remove_stale_copies(self) -> None:
        """Or a loop that opens each new checkpoint would fill its host's disk."""
        kept = {(entry.name, _fingerprint(entry)) for entry in self._checkpoints.entries}
        for key in [key for key, copy in self._copies.items() if key[1:] not in kept and copy.done()]:
            if not (copy := self._copies.pop(key)).exception():
                self._agents.hosts[key[0]].agent.call(RemoveFolder(copy.result().folder))


def _fingerprint(entry: Entry) -> int:
    """Tells apart two checkpoints that have had one name."""
    return hash(tuple(entry.files.items()))
