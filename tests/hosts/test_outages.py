"""Hosts and links on a Ray cluster that fall silent for a while."""

import time

import pytest

from tests.lab import Lab, networks, unavailable
from tests.support import events_of, eventually, require, write

SCRIPT = """
    import os, time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    stops = torch.zeros(1)
    while not stops:
        stops += os.path.exists(os.environ["STOP"])
        dist.all_reduce(stops)
        print("step")
        time.sleep(0.1)
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def cluster():
    require(not unavailable(), unavailable())
    with Lab() as lab:
        head, _ = networks.lan(lab)
        # Ray listens below the kernel's own range, so that a test can cut the job's traffic and leave Ray's.
        for host in lab.hosts:
            host.ray_options = ["--node-manager-port=6700", "--object-manager-port=6701"]
            host.env["STOP"] = str(head.folder / "stop")
        # With its default of 5, Ray itself removes the node after some outages of 30 s.
        head.env["RAY_health_check_failure_threshold"] = "20"
        lab.start_ray()
        yield lab


class Job:
    def __init__(self, lab, folder, *flags):
        head = lab.hosts[0]
        self.path, self._stop = folder / "run", head.folder / "stop"
        self._stop.unlink(missing_ok=True)
        where = ["--workers=2", "--name=run", f"--storage-path={folder}"]
        self.driver = head.start(["trainwire", "run", *where, *flags, write(head.folder / "train.py", SCRIPT)])
        self.await_steps()

    def await_steps(self):
        seen = self.driver.output.count("[rank 1] step")
        eventually(lambda: self.driver.output.count("[rank 1] step") > seen + 10 or self.driver.process.poll(), 120)

    def finish_without_a_restart(self):
        self.await_steps()
        self._stop.touch()
        result = self.driver.wait()
        assert result.code == 0, result.output
        assert (len(events_of(self.path, "attempt_started")), events_of(self.path, "failure")) == (1, [])
        return result.output


def drop(host, what):
    host.sh(f"nft 'table inet outage {{ chain input {{ type filter hook input priority -5; {what} drop; }}; }}'")


def mend(host):
    host.sh("nft delete table inet outage")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seconds", "restarts"),
    [(10, 0), (10, 3), (14, 3), (30, 0), (30, 3)],
)
def test_a_host_that_drops_all_packets_for_a_while_costs_no_restart(cluster, tmp_path, seconds, restarts):
    job = Job(cluster, tmp_path, f"--max-restarts={restarts}")
    drop(cluster.hosts[1], "iif != lo")
    try:
        time.sleep(seconds)
        assert "warning: node2 has been quiet for 3 s; waiting up to 600 s" in job.driver.output
    finally:
        mend(cluster.hosts[1])
    assert "node2 answers again" in job.finish_without_a_restart()


@pytest.mark.slow
def test_a_paused_driver_and_a_frozen_agent_are_no_lost_hosts(cluster, tmp_path):
    job = Job(cluster, tmp_path, "--max-restarts=3")
    with job.driver.paused():
        time.sleep(5)
    job.await_steps()
    assert "quiet" not in job.driver.output

    (agent,) = cluster.hosts[1].pids("ray::[A]gentActor")
    cluster.hosts[1].sh(f"kill -STOP {agent}")
    eventually(lambda: "node2 has been quiet" in job.driver.output)
    cluster.hosts[1].sh(f"kill -CONT {agent}")
    job.finish_without_a_restart()


def test_a_link_that_breaks_is_diagnosed_at_once_and_waited_for(cluster, tmp_path):
    job = Job(cluster, tmp_path)
    drop(cluster.hosts[1], "iif != lo tcp sport 32768-60999 tcp dport 32768-60999")
    try:
        eventually(lambda: "waiting up to 600 s for the network to come back" in job.driver.output)
    finally:
        mend(cluster.hosts[1])
    output = job.finish_without_a_restart()
    assert "warning: Cannot train: node1 and node2 cannot reach each other" in output
    assert "the network is back" in output


@pytest.mark.slow
def test_a_host_that_ray_gives_up_on_is_explained_with_rays_setting(lab, tmp_path):
    head, second = networks.lan(lab)
    head.env["RAY_health_check_failure_threshold"] = "1"
    for host in lab.hosts:
        host.env["STOP"] = str(head.folder / "stop")
    lab.start_ray()
    job = Job(lab, tmp_path)
    drop(second, "iif != lo")
    output = job.driver.wait().output
    assert "node2 was lost: it failed Ray's own health checks" in output
    assert "RAY_health_check_failure_threshold=20" in output


GROUP = """
    import subprocess, torch, torch.distributed as dist
    from trainwire.sgd.torch._trainer import TorchGroup
    from trainwire.torch import TorchConfig

    def reduce_over_a_link_that_resets():
        if dist.get_rank() == 1:
            rule = "iif != lo tcp sport 32768-60999 tcp dport 32768-60999 reject with tcp reset"
            subprocess.run(["nft", "table inet outage { chain i { type filter hook input priority 0; %s; }; }" % rule])
        for _ in range(100):
            dist.all_reduce(torch.ones(1))

    TorchGroup(TorchConfig(), None, num_workers=2).execute(reduce_over_a_link_that_resets)
"""


@pytest.mark.slow
def test_a_worker_group_names_a_broken_link(cluster):
    head, second = cluster.hosts
    try:
        output = head.run(["python", write(head.folder / "group.py", GROUP)]).output
    finally:
        mend(second)
    assert "NetworkError: Cannot train: node1 and node2 cannot reach each other" in output, output
