"""Each kind of host, with names that lead to loopback, and a fast network beside a slow one."""

import json

import pytest

from tests.lab import networks, schedulers
from tests.lab.ssh import start_sshd
from tests.support import JOBS

JOB = f"python {JOBS / 'boosting.py'} xgboost lightgbm"


@pytest.fixture
def hosts(lab):
    networks.lan(lab, mbit=200)
    networks.second_network(lab, mbit=5000)
    networks.publish_names(lab, own="127.0.1.1")
    return lab.hosts


def assert_both_resumed_and_score_as_one_process(output):
    outcomes = [json.loads(line) for line in output.splitlines() if line.startswith('{"rounds"')]
    assert [list(outcome["metrics"]) for outcome in outcomes] == [["train-mlogloss"], ["train-multi_logloss"]], output
    assert output.count("Rank 1 on node2 was killed by SIGKILL") == 2, output
    for outcome in outcomes:
        assert (outcome["resumed_at"], outcome["rounds"]) == (4, 12)
        assert "10.78.0.2" in outcome["peers"]
        assert "10.77.0.2" not in outcome["peers"]
    xgboost, lightgbm = (outcome["loss"] for outcome in outcomes)
    assert xgboost[0] == pytest.approx(xgboost[1], rel=1e-4)
    assert lightgbm[0] == pytest.approx(lightgbm[1], rel=0.1)  # it finds each feature's bins from one worker's rows


def test_over_ssh(lab, hosts):
    assert_both_resumed_and_score_as_one_process(hosts[0].run(JOB, TRAINWIRE_HOSTS=start_sshd(lab)).output)


@pytest.mark.slow
def test_on_ray(lab, hosts):
    lab.start_ray()
    assert_both_resumed_and_score_as_one_process(hosts[0].run(JOB).output)


@pytest.mark.slow
def test_under_slurm(lab, hosts):
    schedulers.start_slurm(lab)
    assert_both_resumed_and_score_as_one_process(schedulers.BatchJob(lab, JOB).wait().output)


@pytest.mark.slow
def test_on_hosts_that_join(lab, hosts):
    place = "PET_NNODES=2 PET_NODE_RANK=$NODE_RANK PET_MASTER_ADDR=$HEAD_ADDR PET_MASTER_PORT=29500"
    first, _ = lab.run_each(f"{place} {JOB}", TRAINWIRE_SECRET="only-the-hosts-of-this-lab-know-it")
    assert_both_resumed_and_score_as_one_process(first.output)
