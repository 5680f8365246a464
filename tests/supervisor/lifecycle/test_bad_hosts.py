"""Hosts that fail the check or keep causing faults, on the simulation's made-up cluster."""

import pytest

from tests.supervisor.lifecycle.simulation import Simulation


def simulated(spares, defects=(), crashes=0, crashes_of_rank_0=0, **limits):
    """Three hosts. The defects are those of node1 and the hosts after it, and the crashes are node1's."""
    simulation = Simulation(0, hosts=3, spares=spares, **{"max_failures": 0, "checks_hosts": bool(defects), **limits})
    simulation.faults, simulation.crashes_of_rank_0 = [], crashes_of_rank_0
    for host, defect in zip(simulation.pool[1:], defects, strict=False):
        host.defect = defect
    simulation.pool[1].crashes_left = crashes
    simulation.run().check()
    return simulation


def last_hosts(simulation):
    return [host.name for host in simulation.hosts]


@pytest.mark.parametrize("defect", ["slow", "broken"])
def test_a_host_that_fails_the_check_is_replaced_at_no_cost_in_restarts(defect):
    simulation = simulated(1, [defect])
    assert (simulation.ends, last_hosts(simulation)) == ([None], ["node0", "node2", "node3"])
    assert simulation.state.counts.attempt == 0
    assert simulation.said == [f"warning: setting node1 aside, because it is {defect}"]


def test_a_spare_is_checked_too():
    assert last_hosts(simulated(2, ["broken", "", "slow"])) == ["node0", "node2", "node4"]


@pytest.mark.parametrize("size", [{"resize_interval_s": 2.0}, {"takes_all_hosts": True}])
def test_a_job_of_no_fixed_size_goes_on_with_the_rest(size):
    simulation = simulated(0, ["broken"], **size)
    assert (simulation.ends, last_hosts(simulation)) == ([None], ["node0", "node2"])


def test_a_slow_host_that_the_job_needs_stays_with_a_warning():
    simulation = simulated(0, ["slow"])
    assert (simulation.ends, len(simulation.hosts)) == ([None], 3)
    assert simulation.said == ["warning: node1 is slow. It stays, since the job does not fit without it."]


def test_the_only_spare_goes_to_the_broken_host_and_not_to_the_slow_one():
    assert last_hosts(simulated(1, ["slow", "broken"])) == ["node0", "node1", "node3"]


def test_a_broken_host_that_the_job_needs_ends_it_before_it_starts():
    simulation = simulated(0, ["broken"], max_failures=-1)
    assert "cannot go on without node1" in str(simulation.ends[0].error)
    assert simulation.steps_left == 3


def test_a_host_is_set_aside_after_its_second_fault_in_a_row():
    simulation = simulated(1, crashes=9, max_failures=2)
    assert (simulation.ends, last_hosts(simulation)) == ([None], ["node0", "node2", "node3"])
    assert simulation.faulted_on == ["node1", "node1"]


def test_one_fault_is_no_reason_to_set_a_host_aside():
    assert "node1" in last_hosts(simulated(1, crashes=1, max_failures=2))


def test_faults_never_shrink_a_job_that_is_not_elastic():
    simulation = simulated(0, crashes=3, max_failures=-1, takes_all_hosts=True)
    assert (simulation.ends, len(simulation.hosts)) == ([None], 3)


def test_a_bug_that_follows_rank_0_costs_no_host():
    simulation = simulated(3, crashes_of_rank_0=8, max_failures=-1)
    assert (simulation.ends, simulation.aside) == ([None], {})
    assert sum("aside" in text for text in simulation.said) == 1
