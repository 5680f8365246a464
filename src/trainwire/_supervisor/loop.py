"""The one loop: it feeds events to the life cycle, and carries out its actions without waiting for them."""

from __future__ import annotations

import contextlib
import functools
import logging
import queue
import signal
import time
from collections.abc import Callable, Set
from concurrent import futures
from typing import Any

from trainwire._agent.protocol.client import AgentClient
from trainwire._agent.protocol.requests import EndWorkers
from trainwire._background import AwakeClock, InOrder, in_background
from trainwire._errors import WorkerGroupError
from trainwire._run.config.checks import spell
from trainwire._supervisor.agents import CALL_TIMEOUT_S, Agents, CallError, PlacedHost
from trainwire._supervisor.callbacks import call_hook
from trainwire._supervisor.checkpoints.transfer import FileTransfer
from trainwire._supervisor.context import RunContext
from trainwire._supervisor.datasets import NO_CPU_LEFT
from trainwire._supervisor.health.supervised import check_links
from trainwire._supervisor.launch import Launch
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire._supervisor.lifecycle.state import AttemptLayout, CheckpointStatus, Limits, Phase, State
from trainwire._supervisor.lifecycle.table import WITH_AGENTS, step
from trainwire._supervisor.placer import Placer
from trainwire._supervisor.slurm import JobEndWatch
from trainwire._supervisor.workers import WorkerMonitor

_TICK_S = 0.1
_CLOSE_S = 3.0
_log = logging.getLogger(__name__)


class Supervisor:
    """The `inbox` takes events, functions to call in the loop, and None, which only wakes it."""

    workers: WorkerMonitor  # of the latest attempt
    job_end: JobEndWatch | None = None
    before_closing: Callable[[list[PlacedHost]], None] | None = None  # gets the hosts that still answer

    def __init__(self, context: RunContext, inbox: queue.SimpleQueue[object]) -> None:
        scaling = context.public.scaling_config
        self.state = State(_limits_of(context))
        self._inbox = inbox
        self._context = context
        self._recorder = context.recorder
        self._provider = context.provider
        self._placer = Placer(context.provider, scaling, context.recorder.notify, lambda: inbox.put(None))
        self._spares = Spares(context, self._placer)
        self._placing = InOrder()
        self._launching = InOrder()
        self._clock = AwakeClock()
        self._lost: set[int] = set()
        self._cleared: list[PlacedHost] = []  # in the order of ranks, those that have seen the latest attempt out
        self._spare_check: futures.Future[bool] | None = None  # one for all hosts that are quiet

    def run_until(self, is_done: Callable[[], bool] = lambda: False) -> None:
        """Or until the run has ended, and then it raises the run's error."""
        self._inbox.put(None)
        while not self.state.has_ended and not is_done():
            for work in (self._take_inbox, self._hear_hosts, self._tick):
                try:
                    work()
                except BaseException as error:  # whatever goes wrong in the driver, the run still ends in order
                    if self.state.has_ended or (work == self._tick and self.state.is_doomed):
                        raise
                    self._fail(error)
        if self.state.has_ended and self.state.fault:
            raise self.state.fault.error

    def feed(self, event: object) -> None:
        before = self.state.phase
        self.state, actions = step(self.state, event, self._clock.now())
        if self.state.phase is not before:
            _log.debug("%s -> %s on %s", before.value, self.state.phase.value, type(event).__name__)
            self._inbox.put(None)
        for action in actions:
            self._perform(action)

    def close(self) -> None:
        self._placer.cancelled.set()
        if self.state.layout.names:
            self.workers.agents.cancel()
            self.workers.launch.close()
        futures.wait([self._placing.submit(self._spares.cancel)], _CLOSE_S)
        before_closing, self.before_closing = self.before_closing, None
        try:
            if before_closing:
                before_closing([host for host in self._cleared if not host.agent.loss])
        finally:
            self._placer.close()

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.feed(m.Signalled(signal.SIGINT, time.time()))
            return
        if self.state.phase in WITH_AGENTS:
            self.workers.saver.give_up()
        self.feed(m.Failed(Fault("fatal", error)))

    def _take_inbox(self) -> None:
        with contextlib.suppress(queue.Empty):
            for _ in range(max(1, self._inbox.qsize())):
                item = self._inbox.get(timeout=_TICK_S)
                if callable(item):
                    item()
                elif item is not None:
                    self.feed(item)

    def _hear_hosts(self) -> None:
        # Before the workers are heard, since some clusters warn them too, and they may end at once.
        if self.state.phase is Phase.TRAINING and self.job_end and (ending := self.job_end.ending()):
            self.feed(m.Looked({}, False, time.time(), ending))
        if self.state.phase in WITH_AGENTS:
            for change in self.workers.agents.check_heartbeats(self._clock.now()):
                self.feed(change)
            for index, host in enumerate(self.workers.agents.hosts):
                if not (self._recorder.is_behind or self.workers.saver.is_behind):  # or else the workers wait
                    self._hear(index)
                if host.agent.loss and index not in self._lost:
                    self._lost.add(index)
                    self._spawn(functools.partial(self._explain_loss, index, host), self.feed)
            for event in self.workers.tend(self.state):
                self.feed(event)

    def _hear(self, host: int) -> None:
        with self._recorder.lock:
            for event in self.workers.hear(host, self.state.phase is Phase.STOPPING):
                self.feed(event)

    def _tick(self) -> None:
        if self.state.phase in WITH_AGENTS:
            stuck = self.workers.hangs.stuck_ranks if self.state.phase is not Phase.TRAINING else frozenset()
            self.feed(m.Tick(self.workers.saver.status(self.state.lost), stuck))
            self.workers.agents.send_orders()
        else:
            self.feed(m.Tick(CheckpointStatus()))
        self._recorder.flush()

    def _perform(self, action: m.Action) -> None:
        match action:
            case m.WriteLog():
                self._recorder.note(action.event, **action.fields)
            case m.Tell():
                self.workers.agents.tell(action.ranks, action.order)
            case m.Ping():
                if action.wants_spare and (not self._spare_check or self._spare_check.done()):
                    quiet = {self.state.layout.nodes[host] for host in self.state.hosts.outages}
                    self._spare_check = self._placing.submit(functools.partial(self._spares.can_replace, quiet))
                spare_check = self._spare_check if action.wants_spare else None
                self._spawn(functools.partial(self._ping, action.host, self.workers.agents, spare_check), self.feed)
            case m.Drop():
                self._placing.submit(functools.partial(self._placer.drop, self.workers.agents.hosts[action.host].node))
            case m.FindRoomWithout():
                find = functools.partial(self._placer.has_room_without, action.nodes, takes_any=False)
                self._await(self._placing.submit(find), lambda is_enough: self.feed(m.RoomFound(is_enough)))
            case m.SetAside():
                self._placing.submit(functools.partial(self._placer.set_aside, action.suspects, action.workers))
            case m.TakeBack():
                self._placing.submit(functools.partial(self._placer.take_back, action.node))
            case m.ExpectRanks():
                self.workers.expect_ranks(action.size, action.hosts, self.state.now)
            case m.Locate():
                self.workers.locate(action.rank, action.host)
            case m.BlameLinks():
                self.workers.hangs.hear_links(action.text)
            case m.CallBack():
                call_hook(self._context.public, "after_exception", worker_exceptions=action.worker_exceptions)
            case m.Run("stand_by"):
                self._placing.submit(self._spares.stand_by)
            case m.Run("place"):
                self._cleared = []  # the placer may let them go
                self._placing.submit(self._spares.cancel)
                self._await(self._placing.submit(self._placer.place), self._begin_attempt)
            case m.Run("exclude_new_hosts"):
                self._placing.submit(self._placer.exclude_new_hosts)
            case m.Run("look" | "look_for_room"):
                self._await(self._placing.submit(functools.partial(self._look, action.task != "look")), self.feed)
            case m.Run("measure"):
                self._await(self._launching.submit(self.workers.launch.prepare), self.feed)
            case m.Run("check_hosts"):
                self._await(self._launching.submit(self.workers.launch.check), self.feed)
            case m.Run("start"):
                for note in self._placer.notes:
                    self._recorder.notify(note)
                if self._context.inputs.datasets and self._provider.has_ray and self._placer.free_cpus < 1:
                    self._recorder.notify(NO_CPU_LEFT)
                self._await(self._launching.submit(self.workers.launch.start), self.feed)
            case m.Run("check_links"):
                launch = self.workers.launch
                measure = None if self.state.limits.is_only_watched else launch.measure  # it cannot move anyway
                check = functools.partial(check_links, self.workers.agents, launch.verdict, measure)
                self._await(self._launching.submit(check), self._hear_links)
            case m.Run("clear_hosts"):
                self._clear_hosts()
            case m.Run("explain_crash"):
                self.workers.hangs.explain_crash()
            case m.Run("judge_speed"):
                self.workers.speed.finish(self.state.now)

    def _begin_attempt(self, hosts: list[PlacedHost]) -> None:
        if self.state.phase is Phase.PLACING:
            agents = Agents(hosts, CALL_TIMEOUT_S + self.state.limits.outage_timeout_s)
            self.workers = WorkerMonitor(self._context, agents, self.state.counts.attempt, self._spawn, self._inbox.put)
            self._lost, self._cleared = set(), []
            names, nodes = tuple(map(agents.names.__getitem__, range(len(hosts)))), tuple(h.node.id for h in hosts)
            newcomers = tuple(node.name for node in self._placer.newcomers)
            self.feed(m.Placed(AttemptLayout(names, nodes, tuple(agents.host_of_rank), newcomers)))

    def _hear_links(self, checked: m.LinksChecked) -> None:
        self.workers.hangs.hear_links(str(checked.error or ""))
        self.feed(checked)

    def _clear_hosts(self) -> None:
        def finish(host: int, _reply: object) -> None:
            self._hear(host)
            cleared.add(host)
            self._cleared = [workers.agents.hosts[index] for index in sorted(cleared)]
            self.feed(m.HostCleared(host))

        workers, cleared = self.workers, set[int]()
        workers.agents.cancel()
        workers.speed.finish(self.state.now)
        for index, host in enumerate(workers.agents.hosts):
            self._await(host.agent.call(EndWorkers(self.state.holds_state)), functools.partial(finish, index))
        self._launching.submit(workers.launch.close)
        if (fault := self.state.fault) and fault.kind in ("raised", "killed"):
            workers.hangs.explain_crash(names_deaths=not self.state.may_restart(fault.kind))

    def _spawn(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        self._await(in_background(work), then)

    def _await(self, task: futures.Future[Any], then: Callable[[Any], None]) -> None:
        """`then` gets the result in the loop, unless the attempt is over by then."""
        placement = self.state.counts.placement

        def finish() -> None:
            if self.state.counts.placement != placement:
                return
            if not (error := task.exception()):
                then(task.result())
            elif not isinstance(error, CallError) and self.state.phase is not Phase.STOPPING:
                raise error
            elif not any(host.agent.loss for host in self.workers.agents.hosts):  # which would explain it better
                self.feed(m.Failed(Fault("raised", WorkerGroupError(str(error)))))

        task.add_done_callback(lambda _: self._inbox.put(finish))

    # These run in the background.

    def _look(self, for_room: bool) -> m.Looked:
        return m.Looked(self._provider.draining(), for_room and self._placer.can_grow(), time.time())

    def _ping(self, host: int, agents: Agents, spare_check: futures.Future[bool] | None) -> m.Pinged | m.HostLost:
        answer = self._provider.ping(agents.hosts[host].node)
        if answer == "refused":
            return m.HostLost(host, f"was lost: it refuses connections to {self._provider.manager}.", is_up=False)
        return m.Pinged(host, answer == "up", has_spare=spare_check is not None and spare_check.result())

    def _explain_loss(self, index: int, host: PlacedHost) -> m.HostLost:
        return m.HostLost(index, host.agent.loss, is_up=self._provider.ping(host.node) == "up")


class Spares:
    """Has spare hosts import the framework before they are needed.

    Its calls block, and must not overlap with each other or with the placer's.
    """

    def __init__(self, context: RunContext, placer: Placer) -> None:
        self._context = context
        self._provider = context.provider
        self._placer = placer
        self._warming: dict[AgentClient, Agents] = {}
        self._announced: set[str] = set()

    def stand_by(self) -> None:
        """While all hosts answer. An idle node of a shared cluster is not this run's to hold."""
        if self._provider.is_shared:
            self.cancel()
            self._placer.release_spares()
        else:
            self._prepare_without({self._placer.largest_host})

    def can_replace(self, nodes: Set[str]) -> bool:
        """Whether the workers fit on other hosts that answer. Those then get ready, in the background."""
        return self._prepare_without(nodes) or self._placer.has_room_without(nodes)

    def cancel(self) -> None:
        """An attempt finishes what is left undone on the hosts that it takes."""
        while self._warming:
            self._warming.popitem()[1].cancel()

    def _prepare_without(self, nodes: Set[str]) -> bool:
        spares = self._placer.hold_spares(nodes)
        for host in spares or ():
            if host.agent not in self._warming:
                self._warming[host.agent] = agents = Agents([host])
                in_background(self._warm, host, agents)  # an error shows again if the host is used
        return spares is not None

    def _warm(self, host: PlacedHost, agents: Agents) -> None:
        if host.node.id not in self._announced:
            self._announced.add(host.node.id)
            self._context.recorder.notify(f"getting {host.node.name} ready as a spare")
        Launch(self._context, agents, FileTransfer(agents), attempt=0).prepare_hosts()


def _limits_of(context: RunContext) -> Limits:
    scaling, given = context.public.scaling_config, context.config.failure_config
    job, inputs = context.job, context.inputs
    return Limits(
        max_failures=given.max_failures,
        max_preemption_failures=given.max_preemption_failures,
        preemption_grace_s=given.preemption_grace_s,
        outage_timeout_s=given.outage_timeout_s,
        hang_timeout_s=given.hang_timeout_s,
        resize_interval_s=scaling.elastic_resize_monitor_interval_s if scaling.elasticity_enabled else None,
        exit_timeout_s=job.exit_timeout_s,
        terminates_after_failure=job.terminates_after_failure,
        is_judged_by_exit_code=job.is_judged_by_exit_code,
        is_only_watched=job.is_only_watched,
        finds_workers=job.finds_workers,
        identity=context.identity,
        may_restart=inputs.may_restart,
        checks_hosts=context.config.check_hosts,
        takes_all_hosts=("workers" in inputs.unspecified or inputs.has_no_size) and not inputs.provided,
        outage_setting=spell("outage_timeout_s"),
        hang_setting=spell("hang_timeout_s"),
        shutdown_timeout_s=given.shutdown_timeout_s,
        save_limit_s=given._save_limit_s,
        shutdown_setting=spell("shutdown_timeout_s"),
        manager=context.provider.manager,
    )
