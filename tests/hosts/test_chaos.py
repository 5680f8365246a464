"""Faults on a Ray cluster whose hosts share no storage."""

import random
import time

import pytest

from tests.lab.faults import Site
from tests.support import eventually

PADDING = 5_000_000  # so that faults fall into transfers and writes too
KINDS = {"worker": "killed", "move": "killed", "link": "network", "host": "host-lost"}


def suffer(site, faults, seed):
    chance = random.Random(seed)
    site.start(padding=PADDING)
    site.await_new_workers([])
    expected, is_on_slow_network = [], False
    for number, fault in enumerate(faults):
        site.await_checkpoint()
        time.sleep(chance.uniform(0, 0.3))
        rank = chance.randrange(2)
        host = site.seat(rank)[0]
        if fault == "link" and is_on_slow_network:
            before = site.steps()
            site.kill_worker(rank)  # the next attempt measures again, and finds the fast network
            expected.append("move")
            site.await_new_workers(before)
            site.await_checkpoint()
        if fault == "link":
            assert site.address_in_use().startswith("10.78.")
        before, began = site.steps(), time.time()
        expected.append(fault)
        if fault == "worker":
            site.kill_worker(rank)
        elif fault == "link":
            host.sh("ip link set data0 down")
        elif fault == "host":
            site.power_off(rank)
        else:
            site.kill_driver()
        committed = site.events("checkpoint")[-1]["metrics"]["done"]
        if fault == "driver":
            eventually(lambda: not site.workers_left())
            site.start(padding=PADDING)
        resumed = site.await_new_workers(before)
        print(f"fault {number}: {fault} of rank {rank}; at step {resumed[1]} again after {resumed[4] - began:.1f} s")
        assert resumed[1] >= committed
        assert not [event for event in site.events("checkpoint_removed") if event["reason"] == "damaged"]
        if is_on_slow_network := fault == "link":
            assert site.address_in_use().startswith("10.77.")
            host.sh("ip link set data0 up")
        elif fault == "host" and "host" in faults[number + 1 :]:
            site.add_host()
    broken = site.finish()
    eventually(lambda: not site.workers_left(), 10)
    noted = [event["kind"] for event in site.events("failure")]
    site.start(name="unbroken", steps=broken["done"])
    site.driver.wait(280)
    assert site.finish() == broken
    return noted, [KINDS[fault] for fault in expected if fault != "driver"]


def test_a_link_that_breaks_moves_the_job_to_another_network_and_changes_no_weight(lab):
    noted, expected = suffer(Site(lab), ["link"], seed=1)
    assert noted == expected


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_hundred_faults(lab):
    faults = ["worker"] * 66 + ["driver"] * 18 + ["host"] * 8 + ["link"] * 8
    random.Random(7).shuffle(faults)
    noted, expected = suffer(Site(lab), faults, seed=7)
    assert noted == expected


@pytest.mark.slow
def test_an_elastic_run_shrinks_when_a_host_is_lost_and_grows_when_one_that_can_train_joins(lab):
    site = Site(lab)
    site.start(scaling={"num_workers": [2, 3]}, failures=0)
    site.await_new_workers([])
    for change in (lambda: site.power_off(2), lambda: site.add_host("ip saddr != 10.77.0.1 drop"), site.add_host):
        site.await_checkpoint()
        before = site.steps()
        change()
        site.await_new_workers(before)
    site.finish()
    assert [event["workers"] for event in site.events("attempt_started")] == [3, 2, 3, 2, 3]


def test_a_drained_host_is_left_at_a_checkpoint_and_a_network_with_no_other_is_diagnosed(lab):
    site = Site(lab)
    site.start(failures=0, outage_s=3)
    site.await_new_workers([])
    site.await_checkpoint()  # by then every rank has made a step, so none of these can pass for a new worker
    leaving, before = site.seat(1)[0], site.steps()
    find = f"import ray; ray.init(); print(*[n['NodeID'] for n in ray.nodes() if n['NodeName'] == '{leaving.address}'])"
    node = site.head.sh(["python", "-c", find]).split()[-1]
    why = "--reason DRAIN_NODE_REASON_PREEMPTION --reason-message spot --deadline-remaining-seconds 60"
    site.head.sh(f"ray drain-node --address $RAY_ADDRESS --node-id {node} {why}")
    site.await_new_workers(before)
    site.await_checkpoint()
    assert [event["kind"] for event in site.events("failure")] == ["preempted"]
    (first, _), (second, _) = site.seat(0), site.seat(1)
    assert leaving not in (first, second)

    first.firewall(f"ip saddr {{ {second.address}, {second.address.replace('77', '78')} }} drop")
    output = site.driver.wait().output
    assert f"NetworkError: Cannot train: {first.name} and {second.name} cannot reach each other" in output
