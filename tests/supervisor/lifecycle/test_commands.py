"""The life cycle of a command on two hosts, on a made-up clock."""

from tests.supervisor.lifecycle.stepping import SteppedRun
from trainwire._agent.protocol.events import Alone, Exited, Found, Raised
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.failures import Failure
from trainwire._supervisor.lifecycle.state import AttemptLayout, Limits, Phase

LIMITS = Limits(0, 0, 0, 600, None, None, float("inf"), True, True, finds_workers=True)
ECHO = Raised("Connection reset by peer", "", None, True)


class Command(SteppedRun):
    def __init__(self):
        super().__init__(LIMITS)
        self.feed(m.Placed(AttemptLayout(("a", "b"), ("0", "1"), (0, 1))), m.Measured(), m.Reached("started"))

    def find(self, *hosts):
        self.feed(*(m.WorkerFound(host, rank, Found(1, len(hosts), False)) for rank, host in enumerate(hosts)))

    def end(self, rank, event):
        host = self.state.layout.names[self.state.layout.host_of_rank[rank]]
        self.feed(m.FoundWorkerEnded(Failure(rank, host, Exited(event, False) if isinstance(event, int) else event)))

    def outcome(self):
        for _ in range(3):
            self.wait(40)
        assert self.state.phase is Phase.STOPPING or self.state.has_ended
        return self.state.fault and self.state.fault.summary

    @property
    def said(self):
        return [one.fields["text"] for one in self.actions if isinstance(one, m.WriteLog) and "text" in one.fields]


def test_a_command_may_take_any_time_to_start_its_ranks_and_the_wait_is_mentioned():
    job = Command()
    job.feed(m.WorkerFound(0, 0, Found(1, 2, False)))
    for _ in range(100):
        job.wait(100)
    assert job.state.phase is Phase.TRAINING
    assert set(job.said) == {"waiting for the command to start rank 1"} and len(job.said) < 10


def test_the_run_lasts_until_every_hosts_command_has_ended():
    job = Command()
    job.find(0, 0, 0, 1)
    for rank in range(4):
        job.end(rank, 0)
    job.feed(m.CommandExited(1, 0))
    job.wait(5000)
    assert job.state.phase is Phase.TRAINING
    job.feed(m.CommandExited(0, 0))
    assert job.outcome() is None


def test_the_rank_that_died_is_blamed_though_another_hosts_launcher_ends_first():
    job = Command()
    job.find(0, 0, 1, 1)
    job.end(0, ECHO)
    job.end(1, -15)
    job.feed(m.WorkerTerminated(2, 0.0))
    job.end(3, -11)
    job.feed(m.CommandExited(0, 1))
    assert job.outcome() == "Rank 3 on b was killed by SIGSEGV."


def test_a_launchers_own_restart_is_left_to_it():
    job = Command()
    job.find(0, 1)
    job.end(1, -9)
    job.end(0, ECHO)
    job.find(0, 1)
    job.feed(m.CommandExited(0, 0), m.CommandExited(1, 0))
    assert job.outcome() is None


def test_training_alone_is_an_error_once_it_lasts_and_none_as_a_step_before_the_real_job():
    brief, lasting = Command(), Command()
    for job in (brief, lasting):
        job.feed(*(m.HostIsAlone(host, Alone("launcher", False, job is lasting)) for host in (0, 1)))
    assert lasting.outcome().startswith("a and b each train alone")
    brief.find(0, 1)
    brief.feed(m.CommandExited(0, 0), m.CommandExited(1, 0))
    assert brief.outcome() is None
