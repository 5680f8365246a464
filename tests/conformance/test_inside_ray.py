"""A trainer as one tenant of a cluster: in a Tune trial, in a job, and beside other trainers."""

import json
from importlib.util import find_spec

import pytest

from tests.conformance.conftest import PROGRAMS, Cluster
from tests.lab import Lab, unavailable
from tests.support import eventually, require, write

pytestmark = pytest.mark.slow
HAS_JOB_SERVER = find_spec("aiohttp_cors") is not None


@pytest.fixture(scope="module")
def cluster():
    require(not unavailable(), unavailable())
    with Lab() as lab:
        yield Cluster(lab, f"--include-dashboard={HAS_JOB_SERVER}")


def test_tune_gets_the_reports_and_a_stopped_trial_leaves_nothing(cluster):
    seen = cluster.run("tune_trials")
    expected = [{"error": None, "score": score, "hosts": ["node1", "node2"], "saved": "3"} for score in (3, 6)]
    assert seen == {"trials": expected, "reservations": []}
    for host in (cluster.head, cluster.second):
        eventually(lambda host=host: host.run("grep -qs 'fork_[s]erver' /proc/[0-9]*/cmdline").code != 0, 30)


def test_several_trainers_run_at_once(cluster):
    values = [[[number, "node1", None], [number, "node2", None]] for number in range(2)]
    assert cluster.run("side_by_side", "2") == {"values": values, "runs": 2}


def test_a_trainer_runs_as_a_ray_job_with_its_runtime_env(cluster):
    require(HAS_JOB_SERVER, "Ray's job server needs: pip install 'ray[default]'")
    head = cluster.head
    write(head.path("/mnt/job/main.py"), (PROGRAMS / "side_by_side.py").read_text())
    environment = json.dumps({"working_dir": "/mnt/job", "env_vars": {"FLAVOUR": "mint"}})
    submit = ["ray", "job", "submit", "--address=http://127.0.0.1:8265", f"--runtime-env-json={environment}"]
    output = head.sh(["env", "-u", "RAY_ADDRESS", *submit, "--", "python", "main.py", "1"])
    assert "trainwire: Ray engine" in output
    assert json.dumps({"values": [[[0, "node1", "mint"], [0, "node2", "mint"]]], "runs": 1}) in output
