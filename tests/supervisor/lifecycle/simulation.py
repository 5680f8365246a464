"""A made-up cluster on a made-up clock, around the real life cycle. It acts as the loop would, and knows the truth."""

import heapq
import itertools
import math
import random
import signal
from collections import Counter

from msgspec.structs import replace

from trainwire import ControllerError, NetworkError, WorkerGroupError
from trainwire._agent.protocol.events import (
    AgreeOnPreemption,
    Exited,
    Interrupt,
    Preempting,
    Raised,
    Release,
    Terminate,
)
from trainwire._agent.worker.jobs import FunctionJob, ScriptJob
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle import outages, reminders, table
from trainwire._supervisor.lifecycle.failures import Failure, Fault
from trainwire._supervisor.lifecycle.outages import QUIET_S
from trainwire._supervisor.lifecycle.state import AttemptLayout, CheckpointStatus, Limits, Phase, State, Suspect

FAULTS = {
    "kill": 4,
    "raise": 3,
    "outage": 4,
    "busy_host": 2,
    "dead_host": 3,
    "dead_agent": 1,
    "broken_link": 3,
    "one_way": 1,
    "hang": 1,
    "dead_fork_server": 1,
    "hung_storage": 1,
    "full_disk": 0.3,
    "worker_sigterm": 1.5,
    "drain": 1,
    "new_host": 1,
    "sigterm": 0.7,
    "ctrl_c": 0.7,
}
DURATIONS = (2, 6, 10, 30, 200, math.inf)
PLACEMENT_TIMEOUT_S = 60
LONGEST_SILENT_WAIT_S = 125  # reminders come every 30 s, and the clock moves in strides
HORIZON_S = 20_000
ECHO = Raised("RuntimeError: Connection closed by peer", "", None, blames_peer=True)
OWN_ERROR = Raised("KeyError: 1", "", None, blames_peer=False)


def exit_policies(job):
    names = ("exit_timeout_s", "terminates_after_failure", "is_judged_by_exit_code")
    return {name: getattr(job, name) for name in names}


class Host:
    def __init__(self, name):
        self.name = name
        self.down_until = self.quiet_until = self.quiet_since = 0.0
        self.has_agent = True
        self.defect = ""  # "slow" or "broken", which the check finds
        self.crashes_left = 0  # it kills a worker that starts there


class Simulation:
    def __init__(self, seed, hosts=None, spares=None, **limits):
        self.chance = chance = random.Random(seed)
        self.size = hosts or chance.randint(1, 3)
        self.each = 1 if hosts else chance.randint(1, 2)
        self.limits = Limits(
            max_failures=chance.choice([0, 1, 3, -1]),
            max_preemption_failures=chance.choice([0, 2, -1]),
            preemption_grace_s=0.0,
            outage_timeout_s=chance.choice([60.0, 600.0]),
            hang_timeout_s=chance.choice([None, 40.0]),
            resize_interval_s=chance.choice([None, None, 2.0]),
            **exit_policies(ScriptJob if chance.random() < 0.3 else FunctionJob),
            checks_hosts=chance.random() < 0.25,
            takes_all_hosts=chance.random() < 0.2,
            save_limit_s=chance.choice([20.0, 3600.0]),
        )
        if limits:
            plain = {**exit_policies(FunctionJob), "checks_hosts": False, "takes_all_hosts": False}
            self.limits = replace(self.limits, **{"hang_timeout_s": None, "resize_interval_s": None, **plain, **limits})
        spares = chance.randint(0, 2) if spares is None else spares
        self.pool = [Host(f"node{number}") for number in range(self.size + spares)]
        for host in self.pool[:4] if not limits else ():
            host.defect = chance.choice(["", "", "", "slow", "broken"])
            host.crashes_left = chance.choice([0] * 15 + [3])
        self.aside, self.faulted_on, self.crashes_of_rank_0 = {}, [], 0
        self.has_second_network, self.asks_for_notices = chance.random() < 0.5, chance.random() < 0.5
        self.save_s = chance.choice([None, None, 1, 40, 200, math.inf])  # how long rank 0's own handler takes, if any
        self.saving_since, self.first_notice_at = None, math.inf
        self.state, self.now, self.queue, self.order = State(self.limits), 0.0, [], itertools.count()
        self.hosts, self.attempt, self.is_running = [], -1, False
        self.broken_until = self.storage_hung_until = self.storage_hung_since = 0.0
        self.is_one_way, self.draining, self.signals = False, {}, []
        self.steps_left, self.commit, self.stored, self.was_warned, self.is_warned = 3, False, 0, False, False
        self.ends, self.failures, self.said, self.said_at, self.moves = [], [], [], 0.0, set()
        self.unheard = set()  # hosts whose last events the supervisor has yet to get
        self.faults = chance.choices(list(FAULTS), list(FAULTS.values()), k=chance.randint(0, 4))

    def run(self):
        for fault in self.faults:
            self.at(self.chance.uniform(0, 14) * self.chance.choice([1, 1, 3]), self.strike, fault)
        return self.run_until(HORIZON_S)

    def run_until(self, horizon):
        stride = 0.5
        while not self.state.has_ended and self.now < horizon:
            self.tick()
            if self.queue and self.queue[0][0] <= self.now + stride:
                self.now, stride = max(self.now, self.queue[0][0]), 0.5
                while self.queue and self.queue[0][0] <= self.now and not self.state.has_ended:
                    _, _, work, arguments = heapq.heappop(self.queue)
                    work(*arguments)
            else:
                self.now, stride = self.now + stride, min(2 * stride, 30)
        return self

    def check(self):
        assert len(self.ends) == 1, f"it ended {len(self.ends)} times, and waits for {reminders.awaited(self.state)!r}"
        for event in (m.Tick(CheckpointStatus()), m.Signalled(signal.SIGINT, 0), m.Failed(None)):
            assert table.step(self.state, event, self.now)[1] == [], "it acted after its end"
        restarts = self.failures[: self.attempt]
        counted = [kind for kind in restarts if kind not in ("preempted", "free", "bad-host")]
        for spent, limit in (
            (len(counted), self.limits.max_failures),
            (restarts.count("preempted"), self.limits.max_preemption_failures),
        ):
            assert limit == -1 or spent <= limit, f"it passed its failure budget: {restarts}"
        fault = self.ends[0]
        assert fault or not self.steps_left, "it finished without doing its work"
        if fault and fault.kind != "fatal" and not self.signals:
            limit = self.limits.max_preemption_failures if fault.kind == "preempted" else self.limits.max_failures
            assert limit != -1, f"it gave up after {fault.kind} with restarts to spare"
        if fault and isinstance(fault.error, NetworkError) and fault.kind == "fatal":
            assert self.attempt == restarts.count("bad-host"), "a network fault on a later attempt was not retried"

    # The loop's part

    def at(self, when, work, *arguments):
        if when < math.inf:
            heapq.heappush(self.queue, (when, next(self.order), work, arguments))

    def later(self, seconds, work, *arguments, hosts=(), storage=False):
        """Within this attempt, once the hosts answer and the storage does."""
        attempt, needed = self.attempt, [self.hosts[host] for host in hosts]

        def when_possible():
            if self.attempt != attempt or not all(host.has_agent for host in needed):
                return
            free_at = max([host.quiet_until for host in needed] + [self.storage_hung_until if storage else 0])
            if free_at > self.now:
                self.at(free_at + 0.01, when_possible)
            else:
                work(*arguments)

        self.at(self.now + seconds, when_possible)

    def tick(self):
        stuck_s = self.now - self.storage_hung_since if self.now < self.storage_hung_until else 0
        busy = self.commit
        self.feed(m.Tick(CheckpointStatus(self.stored, self.was_warned, 0, math.inf, busy, busy, busy, False, stuck_s)))
        is_at_work = self.state.phase is Phase.TRAINING and self.is_running and not self.is_stalled()
        self.said_at = self.now if is_at_work else self.said_at
        assert self.now - self.said_at <= LONGEST_SILENT_WAIT_S, f"it waits silently in {self.state.phase}"

    def feed(self, event):
        self.before = before = self.state.phase
        self.state, actions = table.step(self.state, event, self.now)
        if isinstance(event, m.Signalled | m.WorkerTerminated) or self.state.shutdown.notice:
            self.first_notice_at = min(self.first_notice_at, self.now)
        if self.state.phase is not before:
            self.moves.add((before, self.state.phase))
        for action in actions:
            getattr(self, f"on_{type(action).__name__.lower()}")(action)

    def on_writelog(self, action):
        if "text" in action.fields:
            self.said.append(action.fields["text"])
            self.said_at = self.now

    def on_callback(self, action):
        assert action.worker_exceptions

    def on_run(self, action):
        getattr(self, action.task)()

    def on_end(self, action):
        self.ends.append(action.fault)
        is_storage_dead = self.now < self.storage_hung_until
        if not (len(self.signals) > 1 or is_storage_dead):  # a second signal asks for an end at once
            self.check_nothing_is_left_behind()

    def check_nothing_is_left_behind(self):
        assert not self.commit, "a checkpoint was lost in mid-commit"
        assert not self.unheard, "a host's last events were lost"

    def on_drop(self, action):
        host = self.hosts[action.host]
        silent_s = round(self.now - host.quiet_since, 6)
        is_overdue = self.now < host.quiet_until and silent_s >= self.limits.outage_timeout_s
        gains = self.before in (Phase.SETTLING, Phase.STOPPING) or (self.choose_hosts() and self.may_replace())
        is_down = self.now < host.down_until and silent_s >= outages.REPLACE_AFTER_S and gains
        is_late = self.before is Phase.STOPPING and (self.signals or silent_s > 100)
        assert not host.has_agent or is_overdue or is_down or is_late, f"it gave {host.name} up without proof"
        self.unheard.discard(action.host)
        host.quiet_until = host.down_until  # a new agent is not frozen

    def on_findroomwithout(self, action):
        self.later(0.3, self.feed, m.RoomFound(bool(self.choose_hosts(without={*action.nodes, *self.aside}))))

    def on_setaside(self, action):
        for suspect in action.suspects:
            is_defective = any(host.defect for host in self.hosts if host.name == suspect.node)
            has_proof = is_defective if self.before is Phase.MEASURING else self.faulted_on[-2:] == [suspect.name] * 2
            assert has_proof, f"it set {suspect.name} aside without proof"
            assert any(suspect.name in text and suspect.reason in text for text in self.said), "it did not say why"
            self.aside[suspect.node] = suspect
        self.size = action.workers // self.each or self.size

    def on_takeback(self, action):
        self.aside.pop(action.node, None)

    def may_replace(self):
        return self.limits.max_failures != 0 or self.limits.resize_interval_s is not None

    def on_ping(self, action):
        def answer():
            is_up = self.now >= self.hosts[action.host].down_until
            self.feed(m.Pinged(action.host, is_up, action.wants_spare and not is_up and bool(self.choose_hosts())))

        self.later(0.75 if self.now - self.hosts[action.host].quiet_since < 15 else 20, answer)

    def on_tell(self, action):
        for rank in action.ranks:
            if isinstance(action.order, Release):
                code = self.chance.choice([0] * 60 + [1, -signal.SIGABRT]) if self.size < 10 else 0
                if (
                    rank in self.state.ranks.done
                    or self.state.phase is not Phase.EXITING
                    or not self.state.ranks.failures
                ):
                    self.from_rank(0.3, rank, m.WorkerEnded(self.failure(rank, Exited(code, False))))
            elif isinstance(action.order, Interrupt):
                self.from_rank(0.1, rank, m.WorkerEnded(self.failure(rank, OWN_ERROR)))
            elif isinstance(action.order, Terminate):
                self.from_rank(0.1, rank, m.WorkerEnded(self.failure(rank, Exited(-signal.SIGTERM, False))))
            elif isinstance(action.order, Preempting):
                self.is_warned = self.asks_for_notices
                if action.order.signals and rank == 0 and self.save_s and self.is_running:
                    self.later(0.05, self.begin_save, hosts=[0])
                self.from_rank(0.1, rank, m.Counted(rank, 0, AgreeOnPreemption(5 * self.asks_for_notices)))

    def begin_save(self):
        """Rank 0's handler saves and exits with 0. The other ranks leave at once, in any way."""

        def finish():
            self.saving_since = None
            self.feed(m.Reached("returned", 0))

        if self.is_running and self.state.phase in (Phase.PREEMPTING, Phase.SETTLING):
            self.is_running, self.saving_since = False, self.now
            self.feed(m.Reached("handling", 0))
            self.later(self.save_s, finish, hosts=[0])
            for rank in range(1, self.state.size):
                ends = [m.Reached("returned", rank), m.WorkerEnded(self.failure(rank, OWN_ERROR))]
                self.from_rank(0.2, rank, self.chance.choice(ends))

    def check_save_is_not_cut_short(self):
        state, is_saving, self.saving_since = self.state, self.saving_since is not None, None
        is_overdue = self.now >= self.first_notice_at + self.limits.save_limit_s
        is_lost = (
            0 in state.hosts.gone
            or 0 in state.ranks.done
            or any(one.rank is None for one in (*state.ranks.failures, *state.ranks.exits))
        )
        assert not is_saving or is_overdue or is_lost or state.is_doomed, "it cut a save short"

    def choose_hosts(self, without=None):
        """Like the placer, it falls back on hosts that were set aside, if they work at all."""
        if without is None:
            broken = {node for node, suspect in self.aside.items() if not suspect.is_usable}
            return self.choose_hosts(self.aside) or self.choose_hosts(broken)
        free = [host for host in self.pool if self.now >= host.down_until and host.name not in self.draining]
        free = [host for host in free if host.name not in without]
        least = self.size if self.limits.resize_interval_s is None else max(1, self.size - 1)
        return free[: self.size] if len(free) >= least else []

    def place(self):
        self.check_nothing_is_left_behind()
        self.attempt, self.first_notice_at = self.attempt + 1, math.inf
        self.later(0.2, self.try_placing, self.now)

    def try_placing(self, began):
        if chosen := self.choose_hosts():
            known = set(self.hosts)
            newcomers = tuple(host.name for host in chosen if host not in known)
            self.hosts, self.stored, self.is_warned, self.was_warned = chosen, 0, False, False
            self.unheard, self.everyone = set(range(len(chosen))), range(len(chosen))
            names = tuple(host.name for host in chosen)
            self.feed(
                m.Placed(
                    AttemptLayout(names, names, tuple(h for h in self.everyone for _ in range(self.each)), newcomers)
                )
            )
            for index, host in enumerate(chosen):
                host.has_agent = True
                if self.now < host.quiet_until:
                    self.fall_silent(index)
        elif self.now - began >= PLACEMENT_TIMEOUT_S:
            self.feed(m.Failed(Fault("fatal", ControllerError("Still no room"))))
        else:
            self.said_at = self.now  # the placer says why
            self.later(15, self.try_placing, began)

    def measure(self):
        def finish():
            is_dead = self.now < self.broken_until and not self.has_second_network and len(self.hosts) > 1
            self.broken_until *= is_dead
            self.feed(m.Measured(NetworkError("Cannot train") if is_dead or self.is_one_way else None, not is_dead))
            if is_dead and self.attempt > 5:
                self.broken_until = 0  # somebody has mended it

        self.later(0.5, finish, hosts=self.everyone, storage=True)

    def check_hosts(self):
        bad = [host for host in self.hosts if host.defect]
        suspects = tuple(Suspect(host.name, host.name, f"is {host.defect}", host.defect == "slow") for host in bad)
        is_unexplained = self.now < self.broken_until and len(self.hosts) > 1
        self.later(2, self.feed, m.Checked(suspects, "Cannot train", is_unexplained), hosts=self.everyone)

    def start(self):
        is_broken = self.limits.checks_hosts and any(host.defect == "broken" for host in self.hosts)
        assert not is_broken, "it trains on a host that failed the check"

        def fork():
            self.is_running, self.is_hung = self.state.phase is Phase.STARTING, False
            self.feed(m.Reached("started"))
            connects, self.is_one_way = not self.is_one_way, False
            for rank in range(self.state.size):
                self.from_rank(0.5, rank, m.Reached("loaded", rank))
                if connects:
                    self.from_rank(self.chance.choice([1, 2]), rank, m.Reached("connected", rank))
            if connects:
                self.later(3, self.train)

        self.later(self.chance.choice([0.1, 0.1, 1.5]), fork, hosts=self.everyone, storage=True)

    def is_stalled(self):
        is_cut = self.now < self.broken_until and len(self.hosts) > 1
        return is_cut or self.is_hung or self.commit or any(self.now < host.down_until for host in self.hosts)

    def train(self, stalled_s=0):
        if not self.is_running:
            return
        if crashing := [index for index, host in enumerate(self.hosts[:4]) if host.crashes_left]:
            self.hosts[crashing[0]].crashes_left -= 1
            self.crash(crashing[0] * self.each, Exited(-signal.SIGBUS, False))
        elif self.crashes_of_rank_0:
            self.crashes_of_rank_0 -= 1
            self.crash(0, OWN_ERROR)
        elif self.is_stalled():
            self.feed(m.Stalled())
            if not self.state.is_in_outage:
                self.said_at = self.now  # the hang detector warns
                limit = self.limits.hang_timeout_s or 900  # or the framework's own timeout
                if stalled_s >= limit and self.now >= self.state.links.retry_until:
                    self.feed(m.Failed(Fault("hang", WorkerGroupError("No progress"))))
            pause_s = min(60, max(2, stalled_s))
            self.later(pause_s, self.train, stalled_s + pause_s)
        elif self.steps_left:
            self.feed(m.Reached("stepped"))
            self.commit = True
            self.later(0.5, self.finish_commit, self.is_warned, storage=True)
            self.later(2, self.train)
        else:
            for rank in range(self.state.size):
                self.from_rank(0.1, rank, m.Reached("returned", rank))

    def finish_commit(self, was_warned):
        self.commit, self.stored, self.steps_left, self.was_warned = (
            False,
            self.stored + 1,
            self.steps_left - 1,
            was_warned,
        )

    def look(self, for_room=False):
        can_grow = for_room and len(self.choose_hosts()) > len(self.hosts)
        self.later(0.01 if for_room else 1.5, self.feed, m.Looked(dict(self.draining), can_grow, 0))

    def look_for_room(self):
        self.look(for_room=True)

    def check_links(self):
        def finish():
            if self.now < self.broken_until and len(self.hosts) > 1:
                self.feed(m.LinksChecked(NetworkError("Cannot train"), "over eth1" * self.has_second_network))
            else:
                self.feed(m.LinksChecked())

        is_known = self.state.links.broken_at is not None
        self.later(25 if is_known else 1, finish, hosts=self.everyone)

    def clear_hosts(self):
        def cleared(host):
            self.unheard.discard(host)
            self.feed(m.HostCleared(host))

        self.check_save_is_not_cut_short()
        fault, state = self.state.fault, self.state
        is_elastic_loss = fault and fault.kind == "host-lost" and self.limits.resize_interval_s is not None
        failed_to_grow = state.counts.is_growing and len(state.ranks.connected) < state.size
        is_free = not fault or fault.kind == "resize" or is_elastic_loss or failed_to_grow
        self.failures.append("free" if is_free and not (fault and fault.kind == "bad-host") else fault.kind)
        if fault and fault.kind not in ("preempted", "resize", "bad-host") and not failed_to_grow:
            self.faulted_on.append(fault.host)
        self.is_running = False
        for host in self.everyone:
            self.later(0.1, cleared, host, hosts=[host])

    def stand_by(self):
        assert self.may_replace(), "it kept a spare that it could never use"

    def exclude_new_hosts(self):
        self.pool = [host for host in self.pool if host.name not in self.state.layout.newcomers]

    # The cluster's part

    def failure(self, rank, event):
        return Failure(rank, self.hosts[rank // self.each].name, event)

    def from_rank(self, seconds, rank, event):
        self.later(seconds, self.feed, event, hosts=[rank // self.each])

    def fall_silent(self, index):
        host = self.hosts[index]

        def notice():
            if host.quiet_since + QUIET_S <= self.now < host.quiet_until and index not in self.state.hosts.outages:
                self.feed(m.HostQuiet(index, QUIET_S, is_starting=False))
                self.later(0, self.feed, m.HostBack(index), hosts=[index])

        self.later(QUIET_S, notice)

    def silence(self, index, seconds, is_down):
        host = self.hosts[index]
        host.quiet_since = host.quiet_since if self.now <= host.quiet_until + 0.02 else self.now
        host.quiet_until = max(host.quiet_until, self.now + seconds)
        if is_down:
            host.down_until = max(host.down_until, self.now + seconds)
        self.fall_silent(index)

    def crash(self, rank, event):
        self.is_running = False
        self.from_rank(self.chance.choice([0, 0.2, 1]), rank, m.WorkerEnded(self.failure(rank, event)))
        for peer in range(min(self.state.size, 8)):
            if peer != rank and self.chance.random() < 0.7:
                self.from_rank(0.1, peer, m.WorkerEnded(self.failure(peer, ECHO)))

    def strike(self, fault, seconds=None):
        seconds = seconds or self.chance.choice(DURATIONS)
        has_hosts = self.state.phase in table.WITH_HOSTS
        index = self.chance.randrange(len(self.hosts)) if has_hosts else 0
        rank = index * self.each
        match fault:
            case "sigterm" | "ctrl_c":
                self.send_signal(signal.SIGINT if fault == "ctrl_c" else signal.SIGTERM)
                if self.chance.random() < 0.3:
                    self.at(self.now + self.chance.uniform(0, 1), self.send_signal, signal.SIGINT)
            case "full_disk":
                self.feed(m.Failed(Fault("fatal", ControllerError("No space left"))))
            case "hung_storage" if self.now >= self.storage_hung_until:
                self.storage_hung_since, self.storage_hung_until = self.now, self.now + seconds
            case "broken_link":
                self.broken_until = self.now + seconds
            case "one_way":
                self.is_one_way = self.state.phase not in (Phase.MEASURING, Phase.STARTING) or self.is_one_way
            case "new_host":
                self.pool.append(Host(f"new{self.now}"))
            case "outage" | "busy_host" | "dead_host" if has_hosts:
                self.silence(index, math.inf if fault == "dead_host" else seconds, is_down=fault != "busy_host")
            case "dead_agent" if has_hosts:
                self.hosts[index].has_agent = False
                self.feed(m.HostLost(index, "was lost.", is_up=True))
            case "dead_fork_server" if has_hosts:
                self.is_running = False
                self.feed(m.WorkerEnded(Failure(None, self.hosts[index].name, Exited(1, False))))
            case "drain" if has_hosts:
                self.draining[self.hosts[index].name] = 0
            case "kill" | "raise" if self.is_running:
                self.crash(rank, Exited(-9, False) if fault == "kill" else self.chance.choice([OWN_ERROR, ECHO]))
            case "hang" if self.is_running:
                self.is_hung = True
            case "worker_sigterm" if self.is_running:
                self.from_rank(0, rank, m.WorkerTerminated(rank, 0))

    def send_signal(self, number):
        self.signals.append(number)
        self.feed(m.Signalled(number, 0))


def simulate(seeds):
    """One schedule in 500 has 1,000 hosts. Returns how the runs ended, and the moves between phases."""
    endings, moves = Counter(), set()
    for seed in seeds:
        simulation = Simulation(seed, hosts=1000 if seed % 500 == 499 else None)
        try:
            simulation.run().check()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {simulation.faults}: {error}\n" + "\n".join(simulation.said)) from error
        endings[simulation.ends[0].kind if simulation.ends[0] else "finished"] += 1
        moves |= simulation.moves
    return endings, moves
