"""Whatever dies, and whenever, the job ends with the bits of an unbroken run, on every rank."""

import json
import os
import subprocess

import pytest

from tests.lab import networks
from tests.lab.joined import Pods
from tests.lab.ssh import start_sshd
from tests.support import JOBS, events_of, write
from tests.torch.progress.jobs import result_in, resumptions, run_here, run_on, seeded_faults, words


def over_ssh(lab, hosts, *flags, **settings):
    """The hosts share no storage, and the first only drives."""
    driver, *others = networks.lan(lab, hosts + 1)
    start_sshd(lab)
    listed = ",".join(host.address for host in others)
    return run_on(lab, driver, words("/mnt/runs", f"--hosts={listed}", *flags, **settings)), driver.path(
        "/mnt/runs/run"
    )


def test_ddp_loses_no_step_to_killed_ranks_or_a_dead_host(lab, tmp_path):
    faults = [
        {"ranks": [0], "at": "update", "after": 2},
        {"ranks": [1, 2], "at": "backward", "after": 2},
        {"ranks": [2], "at": "start"},
        {"ranks": [2], "at": "validation"},
        {"ranks": [1], "at": "logged", "after": 2},
        {"ranks": [0], "at": "forward", "after": 2, "host": "crash"},
    ]
    settings = {"epochs": 8, "sleep": 0.02}  # the host must die before the job ends
    result, run = over_ssh(lab, 3, "--workers=4", "--workers-per-host=2", faults=faults, **settings)
    assert result == run_here(tmp_path, 4, epochs=8)
    assert len(events_of(run, "failure")) == len(faults)
    assert {(one["source"], one["steps_lost"]) for one in resumptions(run)} <= {("memory", 0), ("memory", 1)}
    assert "from a surviving rank's memory; the fault cost" in resumptions(run)[0]["text"]
    assert not events_of(run, "checkpoint")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_ddp_through_a_hundred_faults(lab, tmp_path):
    faults = seeded_faults(16, 100, ranks=3, hosts=["crash", "crash", "power_off"])
    result, run = over_ssh(lab, 6, "--workers=3", "--workers-per-host=1", faults=faults, epochs=26, samples=1200)
    assert result == run_here(tmp_path, 3, epochs=26, samples=1200)
    assert len(events_of(run, "failure")) == len(faults)
    assert {one["source"] for one in resumptions(run)} == {"memory"}
    print("steps lost", [one["steps_lost"] for one in resumptions(run)])
    print("seconds lost", sorted(round(one["seconds_lost"], 1) for one in resumptions(run)))


@pytest.mark.parametrize(
    "settings",
    [{"logs": False, "counts": False}, {"accumulate": 4, "loader": {"num_workers": 1, "persistent_workers": True}}],
    ids=["with no collective after the update", "with accumulation and loader processes"],
)
def test_ddp_on_one_host_with_sums_in_shared_memory(tmp_path, settings):
    faults = [fault for fault in seeded_faults(3, 14, ranks=3) if fault["at"] != "load"]
    settings |= {"epochs": 16, "env": {}}
    assert run_here(tmp_path / "a", 3, faults=faults, **settings) == run_here(tmp_path / "b", 3, **settings)
    assert len(events_of(tmp_path / "a/run", "failure")) == len(faults)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("count", "hosts", "epochs"),
    [(2, ["crash"], 2), pytest.param(20, ["crash", "power_off"], 16, marks=pytest.mark.slow)],
)
def test_fsdp2_repeats_only_the_steps_since_its_snapshot(lab, tmp_path, count, hosts, epochs):
    faults = seeded_faults(2, count, ranks=3, hosts=hosts)
    for fault in faults:
        fault["after"] *= 4
    settings = {
        "sharded": True,
        "epochs": epochs,
        "samples": 1200,
        "progress": {"save_every": None, "snapshot_every": 4},
    }
    result, run = over_ssh(lab, 5, "--workers=3", "--workers-per-host=1", faults=faults, **settings)
    assert result == run_here(tmp_path, 3, **settings)
    assert len(events_of(run, "failure")) == len(faults)
    assert {one["source"] for one in resumptions(run)} == {"snapshot"}
    print("steps lost", lost := [one["steps_lost"] for one in resumptions(run)])
    assert max(lost) <= 2 * 4


def test_the_same_script_gives_the_same_bits_under_torchrun_and_resumes_from_a_directory(tmp_path):
    progress = {"save_every": 5, "directory": str(tmp_path / "saved")}
    settings = {"progress": progress, "faults": [{"ranks": [1], "at": "forward", "after": 22}], "sleep": 0.1}
    command = ["torchrun", "--standalone", "--nproc-per-node=3", "--max-restarts=1", JOBS / "progress.py"]
    env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    ended = subprocess.run([*command, json.dumps(settings)], env=env, capture_output=True, text=True, timeout=200)
    assert "trainwire: resumed at step" in ended.stderr
    assert result_in(ended.stdout) == run_here(tmp_path, 3)


def test_state_crosses_between_joined_hosts_that_have_no_secret(lab, tmp_path):
    networks.lan(lab)
    faults = [{"ranks": [1], "at": "update", "after": 3}, {"ranks": [0], "at": "backward", "after": 3}]
    result = result_in(Pods(lab, secret="").start(words("/mnt/runs", faults=faults, progress={})).wait().output)
    assert result == run_here(tmp_path, 2)
    assert [one["source"] for one in resumptions(lab.hosts[0].path("/mnt/runs/run"))] == ["memory"] * 2
    assert lab.hosts[0].path("/mnt/runs/run/progress-b/.metadata").exists()


COUNTING = """
    # A weight grows by 1 each time that its sample is trained on.
    import json, os, time, torch, torch.distributed as dist, trainwire.torch
    from torch.utils.data import DataLoader, DistributedSampler

    dist.init_process_group("gloo")
    attempt, rank, size = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), dist.get_rank(), dist.get_world_size()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding.from_pretrained(torch.zeros(120, 1), False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    loader = DataLoader(range(120), 12 // size, sampler=DistributedSampler(range(120)))
    progress = trainwire.torch.Progress(model=model, optimizer=optimizer, save_every=None)
    for epoch in progress.epochs(2):
        for samples in progress.batches(loader):
            (-size * model(samples).sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
            if (attempt, progress.step, rank) == (0, 3, 2):
                print("HOST crash", os.uname().nodename, flush=True)
                time.sleep(60)
            if (attempt, progress.step, rank) == (1, 6, 0):
                os._exit(1)
            dist.barrier()
    if rank == 0:
        print("RESULT", json.dumps([size, model.module.weight.flatten().round().tolist()]), flush=True)
"""


def test_an_elastic_job_that_loses_a_host_in_mid_step_sees_each_sample_once_also_through_tunnels(lab, tmp_path):
    driver, *others = networks.lan(lab, 4)
    start_sshd(lab)
    hosts = ",".join(host.address for host in others)
    flags = [f"--hosts={hosts}", "--workers=2:3", "--workers-per-host=1", "--max-restarts=2", "--tunnel"]
    for host in others:
        host.firewall("ct state established,related accept", "tcp dport 22 accept", "meta l4proto tcp reject")
    assert run_on(lab, driver, [*flags, write(tmp_path / "counting.py", COUNTING)]) == [2, [2] * 120]
