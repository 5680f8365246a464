"""Hosts that are excluded or set aside, on every kind of cluster."""

import re

import pytest

from tests.hosts.test_faults import in_a_slurm_job, on_ray, over_ssh
from tests.lab import networks
from tests.lab.joined import joined
from tests.support import write

JOB = """
    import os, socket

    if socket.gethostname() == "node2":
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    print("ON", socket.gethostname(), "in attempt", os.environ["TORCHELASTIC_RESTART_COUNT"])
"""
SLOW = [pytest.param(provider, marks=pytest.mark.slow) for provider in (on_ray, in_a_slurm_job, joined)]


@pytest.mark.parametrize("provider", [over_ssh, *SLOW])
def test_a_host_that_causes_two_faults_gives_way_to_one_that_is_not_excluded(lab, provider):
    folder = networks.lan(lab, 4)[0].folder
    options = ["--workers=2", "--workers-per-host=1", "--max-restarts=2", "--exclude=node1", "--storage-path=/mnt/runs"]
    result = provider(lab)([*options, write(folder / "job.py", JOB)]).wait()
    assert result.code == 0, result.output
    assert "(gpu-fault)" in result.output and "no such host" not in result.output
    assert "setting node2 aside, because it has caused two faults in a row" in result.output
    assert sorted(re.findall(r"ON (\w+) in attempt 2", result.output)) == ["node3", "node4"]


@pytest.mark.slow
@pytest.mark.parametrize("provider", [in_a_slurm_job, joined])
def test_a_job_of_no_given_size_takes_all_hosts_but_the_excluded(lab, provider):
    folder = networks.lan(lab, 3)[0].folder
    result = provider(lab)(["--exclude=node2", "--storage-path=/mnt/runs", write(folder / "job.py", JOB)]).wait()
    assert sorted(re.findall(r"ON (\w+) in attempt 0", result.output)) == ["node1", "node3"], result.output
