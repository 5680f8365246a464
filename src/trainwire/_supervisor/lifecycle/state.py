"""What the life cycle knows. Times are seconds in which the driver was awake."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from trainwire._agent.protocol.events import Alone, Exited
from trainwire._errors import NetworkError, PreemptionInfo
from trainwire._net.explain.words import listing
from trainwire._supervisor.lifecycle.failures import Failure, Fault, Kind


class Phase(enum.Enum):
    PLACING = "placing"
    MEASURING = "measuring"
    STARTING = "starting"
    TRAINING = "training"
    PREEMPTING = "preempting"
    SETTLING = "settling"  # a worker has failed, and the others' last errors and checkpoints are coming in
    EXITING = "exiting"  # the workers run their exit handlers
    STOPPING = "stopping"
    BACKING_OFF = "backing off"
    WATCHING = "watching"  # the user's own launcher runs the workers
    ENDED = "ended"


class Limits(Struct, frozen=True):
    max_failures: int
    max_preemption_failures: int
    preemption_grace_s: float
    outage_timeout_s: float
    hang_timeout_s: float | None
    resize_interval_s: float | None  # None: the run is not elastic
    exit_timeout_s: float  # these three are the job's: see `Job`
    terminates_after_failure: bool
    is_judged_by_exit_code: bool
    is_only_watched: bool = False
    finds_workers: bool = False
    identity: Mapping[str, object] = {}  # the fields of `run_started`
    may_restart: bool = True
    checks_hosts: bool = False
    takes_all_hosts: bool = False  # the user gave no size, so the hosts decide it
    outage_setting: str = "outage_timeout_s"  # as this user would write it
    hang_setting: str = "hang_timeout_s"
    shutdown_timeout_s: float | None = None  # as the user has set it
    save_limit_s: float = 3600.0  # the same, or its default after a signal
    shutdown_setting: str = "shutdown_timeout_s"
    manager: str = "The cluster"  # see `HostProvider`


class AttemptLayout(Struct, frozen=True):
    """An attempt's hosts, by index."""

    names: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    host_of_rank: tuple[int, ...] = ()
    newcomers: tuple[str, ...] = ()  # the names of those that the attempt before did not have

    def names_of(self, hosts: Iterable[int]) -> str:
        return listing([self.names[host] for host in hosts])


class CheckpointStatus(Struct, frozen=True):
    """How this attempt's checkpoints stand."""

    stored: int = 0
    was_warned: bool = False  # a loop that had seen a pre-emption has stored one, and is seen training again
    reports: int = 0  # of the rank that is furthest ahead
    first_unstored: float = math.inf  # the number of the oldest report whose checkpoint is neither stored nor dropped
    is_uploading: bool = False
    is_committing: bool = False
    may_complete: bool = False  # some checkpoint lacks nothing from the ranks that have failed
    is_one_behind: bool = False  # a running rank has yet to make the last report of those that have failed
    stuck_s: float = 0.0  # for how long a write to the run's log has not returned
    commit_s: float = 0.0  # for how long a checkpoint has been moving into its place there


class Outage(Struct, frozen=True):
    since: float
    is_starting: bool  # its agent has never spoken, and may be installing packages
    is_disconnected: bool = False  # it began with the connection to its agent being closed
    is_down: bool = False  # its kernel does not answer either
    ping_at: float = math.inf


class PendingPreemption(Struct, frozen=True):
    """A notice that the workers have been given."""

    cause: str
    info: PreemptionInfo
    is_sigterm: bool
    since: float
    deadline: float  # until which a job that does nothing about it runs on, in the hope of a checkpoint
    storage: CheckpointStatus  # as it stood then
    questions: Mapping[int, tuple[int, int]] = {}  # by rank: its question's number, and its calls so far
    threshold: int | None = None  # the call after which all ranks see the notice; 0 if the loop never asks
    safe_at: float | None = None  # soon after its checkpoint was stored
    late_reports: int | None = None  # how many there were a good while after that


class Suspect(Struct, frozen=True):
    """A host that the job would be better off without."""

    node: str
    name: str
    reason: str  # the rest of a sentence that begins with its name
    is_usable: bool  # it is better than no host
    symptom: str = ""


class HostRecord(Struct, frozen=True):
    """What the run has learnt about its hosts, by node."""

    checked: frozenset[str] = frozenset()
    replacements: int = 0  # placements that the check undid; they are no attempts, since no worker started
    last_at_fault: str = ""
    on_trial: Suspect | None = None  # set aside after the last fault, and cleared if the same one follows
    jobs_own: frozenset[str] = frozenset()  # the symptoms of faults that have followed the job to another host


class Counts(Struct, frozen=True):
    """What outlasts an attempt."""

    attempt: int = 0
    failures: int = 0
    preemptions: int = 0
    without_checkpoint: int = 0  # attempts in a row
    workers: int = 0  # of the attempt before
    is_growing: bool = False
    failed_at: float | None = None  # until the job has made a step again
    hosts: HostRecord = HostRecord()
    full_gpu_at: int | None = None  # as in the last fault

    @property
    def placement(self) -> int:
        return self.attempt + self.hosts.replacements


class Startup(Struct):
    """The steps before the workers train."""

    connect_error: NetworkError | None = None  # what to say if the workers do not connect
    is_checking: bool = False
    check_text: str = ""  # what to say if the job cannot go on
    has_started: bool = False


class RankStatus(Struct):
    """How far each rank has come, and how it has ended."""

    loaded: frozenset[int] = frozenset()
    connected: frozenset[int] = frozenset()
    returned: frozenset[int] = frozenset()
    done: frozenset[int] = frozenset()  # their code has returned, raised or died
    released: frozenset[int] = frozenset()
    stuck: frozenset[int] = frozenset()  # they have long waited for their peers
    handling: frozenset[int] = frozenset()  # their own handler has been given a signal
    failures: tuple[Failure, ...] = ()
    exits: tuple[Failure, ...] = ()  # of ranks that had returned or raised
    keeps_state: bool = False  # the workers can leave their state in memory for the next attempt
    has_advanced: bool = False  # and that state is newer than what they began with


class Shutdown(Struct):
    """What has asked the workers to end, and how long they may take."""

    signal: int = 0  # the first that the driver got
    notice: PendingPreemption | None = None
    is_warned: bool = False  # get_preemption_info() has told the user's code of the notice
    is_last_attempt: bool = False  # a scheduler is about to end the job
    save_until: float = math.inf  # set by a signal or a pre-emption
    exit_by: float = math.inf  # until then, even ranks that are not saving are left to exit
    reports_at_exit: int = 0  # a checkpoint among these may still arrive

    @property
    def is_asked_for(self) -> bool:
        return self.notice is not None or self.save_until < math.inf


class Polling(Struct):
    """When the provider is next asked about drains, and about room to grow."""

    look_at: float = 0.0
    grow_at: float = 0.0
    stored_at_look: int = 0


class HostHealth(Struct):
    """Which of the attempt's hosts are quiet, lost or in doubt."""

    outages: Mapping[int, Outage] = {}
    gone: frozenset[int] = frozenset()  # they are lost, or their workers have been ended
    suspects: tuple[Suspect, ...] = ()  # until it is known whether the job fits without them
    is_standing_by: bool = False  # spares are as they should be while all hosts answer
    back_at: float = -math.inf  # when a host that was down last answered again


class LinkHealth(Struct):
    """What the checks of the links between the hosts have found."""

    check_began: float | None = None
    check_at: float = 0.0
    fine_at: float = -math.inf
    broken_at: float | None = None
    retry_until: float = 0.0  # TCP may take until then to notice that an outage is over


class Watch(Struct):
    """What is known of a job that is only watched."""

    status: str = ""  # as last logged
    is_blind: bool = False  # a rank of this attempt is lost from sight
    has_killed: bool = False  # its workers
    quiet: frozenset[int] = frozenset()  # hosts
    exit_codes: Mapping[int, int | None] = {}  # of each host's command
    ends_at: float = math.inf


class CommandStatus(Struct):
    """What is known of a command that runs once on each host, and of the workers below it."""

    placed: int = 0  # workers, which need not be as many as it starts
    found: frozenset[int] = frozenset()  # the ranks of its latest job
    ends: tuple[Failure, ...] = ()  # of ranks, held back until the command shows what follows from them
    exits: Mapping[int, Failure] = {}  # by host
    alone: Mapping[int, Alone] = {}  # by host
    tell_at: float = math.inf  # of the failures among those ends
    is_failing: bool = False
    has_logged_training: bool = False


class State(Struct):
    """Each attempt begins with a new one, which keeps only the `limits` and the `counts`."""

    limits: Limits
    counts: Counts = Counts()
    phase: Phase = Phase.BACKING_OFF  # with no delay, so the first tick places the workers
    now: float = 0.0
    since: float = 0.0  # of the phase, or of a step within it
    remind_at: float = math.inf
    layout: AttemptLayout = AttemptLayout()
    storage: CheckpointStatus = CheckpointStatus()
    fault: Fault | None = None  # what ends this attempt

    startup: Startup = field(default_factory=Startup)
    ranks: RankStatus = field(default_factory=RankStatus)
    shutdown: Shutdown = field(default_factory=Shutdown)
    polling: Polling = field(default_factory=Polling)
    hosts: HostHealth = field(default_factory=HostHealth)
    links: LinkHealth = field(default_factory=LinkHealth)
    watch: Watch = field(default_factory=Watch)
    command: CommandStatus = field(default_factory=CommandStatus)

    def copy(self) -> State:
        """One that `step` may change. No field of a part holds a value that is changed in place."""
        return replace(
            self,
            startup=replace(self.startup),
            ranks=replace(self.ranks),
            shutdown=replace(self.shutdown),
            polling=replace(self.polling),
            hosts=replace(self.hosts),
            links=replace(self.links),
            watch=replace(self.watch),
            command=replace(self.command),
        )

    @property
    def size(self) -> int:
        return len(self.layout.host_of_rank)

    @property
    def waited(self) -> float:
        return self.now - self.since

    @property
    def is_in_outage(self) -> bool:
        return bool(self.hosts.outages) or self.links.broken_at is not None

    @property
    def has_ended(self) -> bool:
        return self.phase is Phase.ENDED

    @property
    def is_doomed(self) -> bool:
        return self.fault is not None and self.fault.kind == "fatal"

    @property
    def present(self) -> frozenset[int]:
        """The ranks whose hosts are not gone."""
        return frozenset(rank for rank, host in enumerate(self.layout.host_of_rank) if host not in self.hosts.gone)

    @property
    def lost(self) -> frozenset[int | None]:
        """The ranks that will give no more to a checkpoint, though they have not finished."""
        away = frozenset(range(self.size)) - self.present if self.hosts.gone else frozenset()
        return (
            frozenset(
                one.rank for one in (*self.ranks.failures, *self.ranks.exits) if one.rank not in self.ranks.returned
            )
            | away
        )

    @property
    def still_exiting(self) -> frozenset[int]:
        """The ranks whose processes have yet to end."""
        ends = (*self.ranks.exits, *self.ranks.failures)
        return self.present - {one.rank for one in ends if isinstance(one.event, Exited)}

    @property
    def has_taken_notice(self) -> bool:
        """If so, the job's end does not mean that its work is done."""
        return self.shutdown.notice is not None and (self.shutdown.is_warned or bool(self.ranks.handling))

    @property
    def holds_state(self) -> bool:
        """Whether the workers of an attempt that is ending should leave their state: only if another may follow."""
        if not self.ranks.keeps_state or not (self.fault or self.ranks.failures):
            return False
        return self.may_restart(self.fault.kind if self.fault else "preempted" if self.shutdown.notice else "host-lost")

    def cost_of(self, kind: Kind) -> tuple[int, int]:
        """The failures and pre-emptions so far, with one more fault of this kind."""
        is_free = kind in ("resize", "preempted", "bad-host")
        is_free |= kind == "host-lost" and self.limits.resize_interval_s is not None
        return self.counts.failures + (not is_free), self.counts.preemptions + (kind == "preempted")

    def may_restart(self, kind: Kind) -> bool:
        if kind == "fatal" or self.shutdown.signal or self.shutdown.is_last_attempt or not self.limits.may_restart:
            return False
        limits = (self.limits.max_failures, self.limits.max_preemption_failures)
        return all(limit == -1 or cost <= limit for cost, limit in zip(self.cost_of(kind), limits, strict=True))

    def host_fault(self, kind: Kind, error: BaseException, host: int) -> Fault:
        return Fault(kind, error, self.layout.host_of_rank.index(host), self.layout.names[host])
