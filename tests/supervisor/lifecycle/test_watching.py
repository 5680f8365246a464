"""The life cycle of a job that another launcher runs, on a made-up clock."""

import pytest

from tests.supervisor.lifecycle.stepping import SteppedRun
from trainwire._agent.protocol.events import Exited, Found, Kill
from trainwire._errors import WorkerGroupError
from trainwire._supervisor.lifecycle import messages as m
from trainwire._supervisor.lifecycle.failures import Failure, Fault
from trainwire._supervisor.lifecycle.state import AttemptLayout, Limits

LIMITS = Limits(0, 0, 0, 600, None, None, 0, False, False, is_only_watched=True)


class Watched(SteppedRun):
    def __init__(self):
        super().__init__(LIMITS)
        self.feed(m.Placed(AttemptLayout(("a", "b"), ("0", "1"), (0, 1))))
        self.actions.clear()

    def find(self, hosts, has_group=True):
        self.feed(*(m.WorkerFound(host, rank, Found(1, len(hosts), has_group)) for rank, host in enumerate(hosts)))

    def exit(self, rank, code):
        self.feed(m.WorkerEnded(Failure(rank, "ab"[rank], Exited(code, False))))

    def logged(self, event, field):
        return [one.fields[field] for one in self.actions if isinstance(one, m.WriteLog) and one.event == event]

    @property
    def orders(self):
        return [action.order for action in self.actions if isinstance(action, m.Tell)]


@pytest.fixture
def job():
    return Watched()


def test_the_launchers_restart_is_a_new_attempt_and_no_failure_of_the_run(job):
    job.find([0, 1])
    job.exit(1, 3)
    job.exit(0, -15)
    job.find([0, 1])
    job.exit(0, 0)
    job.exit(1, 0)
    assert job.logged("failure", "summary") == ["Rank 1 on b exited with code 3."]
    assert (job.logged("attempt_started", "attempt"), job.logged("run_ended", "status")) == ([0, 1], ["finished"])


def test_processes_that_only_start_the_workers_are_no_attempt_even_if_one_is_late(job):
    job.feed(m.WorkerFound(0, 0, Found(1, 2, False)))
    job.find([0, 0, 1, 1])
    job.feed(m.WorkerFound(1, 1, Found(1, 2, False)))
    assert (job.logged("attempt_started", "attempt"), job.state.layout.host_of_rank) == ([0, 0], (0, 0, 1, 1))


def test_no_fault_ends_the_workers_and_only_the_users_limit_does(job):
    job.find([0, 1])
    job.exit(1, 3)
    job.feed(m.HostQuiet(1, 3, False), m.Stalled(), m.LinksChecked(WorkerGroupError("cut")), m.Signalled(15, 0))
    job.wait(10_000)
    job.feed(m.HostLost(1, "was lost.", False), m.Failed(Fault("raised", WorkerGroupError("no answer"))))
    job.wait(10_000)
    assert (job.orders, job.state.has_ended) == ([], False)
    job.feed(*[m.Failed(Fault("hang", WorkerGroupError("No progress")))] * 2)
    assert job.orders == [Kill()]


def test_a_failure_of_our_own_ends_the_watching_and_no_worker(job):
    job.find([0, 1])
    job.feed(m.Failed(Fault("fatal", KeyError("ours"))))
    assert (job.orders, job.state.has_ended, job.logged("run_ended", "status")) == ([], True, ["ended"])


@pytest.mark.parametrize(
    ("codes", "status"), [((0, 0), "finished"), ((None, None), "ended"), ((0, 7), "failed"), ((0,), "finished")]
)
def test_the_run_ends_soon_after_the_first_hosts_command(job, codes, status):
    job.find([0, 1])
    job.feed(*(m.CommandExited(host, code) for host, code in enumerate(codes)))
    job.wait(3)
    assert (job.state.has_ended, job.logged("run_ended", "status")) == (True, [status])


def test_a_rank_that_is_never_found_or_is_lost_from_sight_is_named_once(job):
    job.feed(m.WorkerFound(0, 0, Found(1, 2, True)))
    job.wait(120)
    job.wait(120)
    job.feed(m.WorkerFound(1, 1, Found(1, 2, True)), m.WorkerUnwatched(1), m.HostLost(1, "was lost.", False))
    first, second = job.logged("notice", "text")
    assert first.startswith("nothing has been heard from rank 1")
    assert second.startswith("rank 1 can no longer be watched")


def test_links_are_checked_again_after_a_restart_that_cut_a_check_short(job):
    job.find([0, 1])
    job.feed(m.Stalled())
    job.exit(1, 3)
    job.find([0, 1])
    job.feed(m.Stalled())
    assert job.actions.count(m.Run("check_links")) == 2
