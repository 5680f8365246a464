"""The same faults, on every kind of host. The job has two workers, and only the first host sees the run directory."""

import os
import time

import pytest

from tests.lab import networks
from tests.lab.joined import joined
from tests.lab.schedulers import BatchJob, start_slurm
from tests.lab.ssh import HOME, start_sshd
from tests.support import JOBS, ROOT, events_of, eventually, require


def on_one_machine(lab):
    return lambda words: lab.hosts[0].start(["trainwire", "run", "--engine=local", *words])


def on_ray(lab):
    lab.start_ray()
    return lambda words: lab.hosts[0].start(["trainwire", "run", *words])


def over_ssh(lab):
    hosts = start_sshd(lab)
    return lambda words: lab.hosts[0].start(["trainwire", "run", f"--hosts={hosts}", *words])


def in_a_slurm_job(lab):
    start_slurm(lab)
    return lambda words: BatchJob(lab, ["trainwire", "run", *words], len(lab.hosts), "--no-kill")


PROVIDERS = [on_one_machine, on_ray, over_ssh, in_a_slurm_job, joined]


class Run:
    def __init__(self, lab, start, *flags):
        self.hosts = {host.name: host for host in lab.hosts}
        self._orders, self._path = lab.hosts[0].folder, lab.hosts[0].path("/mnt/runs/run")
        (self._orders / "finish").unlink(missing_ok=True)
        where = ["--workers=2", "--name=run", "--storage-path=/mnt/runs"]
        self.job = start([*where, *flags, JOBS / "obedient.py", self._orders])

    def events(self, kind):
        return events_of(self._path, kind) if (self._path / "events.jsonl").exists() else []

    def await_checkpoint(self):
        """Returns its metrics."""
        since = time.time()

        def stored():
            assert self.job.process.poll() is None, self.job.output
            return [event for event in self.events("checkpoint")[-1:] if event["time"] > since]

        return eventually(stored, 90)[0]["metrics"]

    def survive(self, fault, kind):
        """No checkpoint is lost, and the failure is put down to rank 1."""
        committed, failures = self.await_checkpoint()["step"], len(self.events("failure"))
        fault()
        (failure,) = eventually(lambda: self.events("failure")[failures:])
        assert (failure["kind"], failure["rank"]) == (kind, 1), self.job.output
        eventually(lambda: len(self.events("recovered")) > failures)
        assert self.await_checkpoint()["first"] > committed

    def order(self, name):
        (self._orders / name).touch()

    def worker(self):
        return [event for event in self.events("worker_started") if event["rank"] == 1][-1]

    def signal(self, process, name):
        self.hosts[process["host"]].sh(f"kill -{name} {process['pid']}")

    def assert_nothing_is_left(self):
        eventually(lambda: not any(host.pids("fork_[s]erver") for host in self.hosts.values()), 30)


@pytest.mark.parametrize(
    "provider", [pytest.param(one, marks=() if one is over_ssh else pytest.mark.slow) for one in PROVIDERS]
)
def test_workers_that_die_raise_or_hang_and_a_driver_that_is_signalled_or_killed(lab, provider):
    networks.lan(lab)
    start = provider(lab)
    run = Run(lab, start, "--max-restarts=3", "--hang-timeout=4")
    run.survive(lambda: run.signal(run.worker(), "KILL"), "killed")
    run.survive(lambda: run.order("raise"), "raised")
    run.survive(lambda: run.order("hang"), "hang")
    assert (run.worker()["host"] == "node1") == (provider is on_one_machine)

    run.signal(run.events("run_started")[-1], "TERM")
    assert run.job.wait().code != 0
    warned = run.events("checkpoint")[-1]["metrics"]
    assert warned["warned"] and "pre-empted" in run.events("run_ended")[0]["error"]
    run.assert_nothing_is_left()

    run = Run(lab, start)
    assert run.await_checkpoint()["first"] == warned["step"] + 1
    run.signal(run.events("run_started")[-1], "KILL")
    run.assert_nothing_is_left()


@pytest.mark.parametrize(
    "provider",
    [
        one if one is over_ssh else pytest.param(one, marks=pytest.mark.slow)
        for one in PROVIDERS
        if one is not on_one_machine
    ],
)
def test_a_host_that_is_silent_is_waited_for_and_one_that_is_dead_gives_way_to_a_spare(lab, provider):
    networks.lan(lab, 3)
    run = Run(lab, provider(lab), "--max-restarts=1")
    run.await_checkpoint()
    host = run.hosts[run.worker()["host"]]
    (spare,) = [other for other in lab.hosts[1:] if other is not host]
    if provider is on_ray:  # an idle node there is not the run's own
        assert not spare.pids("ray::[A]gentActor")
    host.firewall("drop")
    eventually(lambda: any("has been quiet" in event["text"] for event in run.events("notice")))
    if provider is on_ray:
        eventually(lambda: any("ready as a spare" in event["text"] for event in run.events("notice")))
    host.sh("nft delete table inet guard")
    run.await_checkpoint()
    assert run.events("failure") == []
    if provider is on_ray:
        eventually(lambda: not spare.pids("ray::[A]gentActor"))
        query = "import ray; ray.init(); print([g['state'] for g in ray.util.placement_group_table().values()])"
        states = lab.hosts[0].run(["python", "-c", query]).output
        assert (states.count("CREATED"), states.count("REMOVED")) == (2, 1), states

    run.survive(run.hosts.pop(host.name).power_off, "host-lost")
    assert run.worker()["host"] != host.name
    run.order("finish")
    eventually(lambda: run.events("run_ended"))
    assert run.events("run_ended")[0]["status"] == "finished"
    run.assert_nothing_is_left()


@pytest.mark.parametrize("provider", [joined, *(pytest.param(one, marks=pytest.mark.slow) for one in PROVIDERS[2:4])])
def test_a_spare_is_ready_beforehand_outlasts_a_restart_and_takes_over_from_a_host_that_crashes(lab, provider):
    *_, spare = networks.lan(lab, 3)
    run = Run(lab, provider(lab), "--max-restarts=2")
    (server,) = eventually(lambda: spare.pids("fork_[s]erver"))
    run.survive(lambda: run.signal(run.worker(), "KILL"), "killed")
    run.hosts.pop(run.worker()["host"]).crash()
    eventually(lambda: len(run.events("recovered")) == 2)
    assert run.worker()["host"] == spare.name
    assert spare.path(f"/proc/{run.worker()['pid']}/stat").read_text().split()[3] == str(server)
    run.order("finish")
    run.assert_nothing_is_left()


def test_an_elastic_run_goes_on_without_a_host_and_grows_once_it_is_back(lab):
    _, second, third = networks.lan(lab, 3)
    hosts = start_sshd(lab, lab.hosts[:2]) + f",{third.address}"
    run = Run(lab, lambda words: lab.hosts[0].start(["trainwire", "run", f"--hosts={hosts}", *words]), "--workers=2:3")
    run.await_checkpoint()
    start_sshd(lab, [third])
    eventually(lambda: run.events("resized"))
    run.await_checkpoint()
    run.hosts.pop(second.name).power_off()
    eventually(lambda: len(run.events("resized")) == 2)
    assert run.await_checkpoint()["first"] > 0
    assert [event["workers"] for event in run.events("attempt_started")] == [2, 3, 2]


@pytest.mark.slow
def test_fashion_mnist_over_ssh_survives_a_killed_worker_and_a_dead_host(lab):
    require(os.path.isdir("/usr/share/datasets/fashion-mnist"), "needs dataset-fashion-mnist")
    first, *_ = networks.lan(lab, 3)
    hosts, by_name = start_sshd(lab), {host.name: host for host in lab.hosts}
    first.sh(f"mkdir /mnt/project; cp {ROOT}/examples/fashion*.py /mnt/project")
    command = "cd /mnt/project; python fashion_mnist.py --name run --epochs 4 --max-restarts 2"
    driver, run = first.start(command, TRAINWIRE_HOSTS=hosts), first.path(f"{HOME}/trainwire_results/run")

    def rank_1_after(checkpoints):
        eventually(lambda: (run / "events.jsonl").exists() and len(events_of(run, "checkpoint")) >= checkpoints, 120)
        return [event for event in events_of(run, "worker_started") if event["rank"] == 1][-1]

    worker = rank_1_after(1)
    by_name[worker["host"]].sh(f"kill -9 {worker['pid']}")
    by_name[rank_1_after(2)["host"]].power_off()
    result = driver.wait(200)
    assert [event["kind"] for event in events_of(run, "failure")] == ["killed", "host-lost"], result.output
    assert float(result.output.rpartition("accuracy=")[2]) > 0.8
    assert (run / "checkpoint_000003" / "model.pt").exists()
