"""The GPU suite, which `scripts/test-gpu` runs. With `--cpu`, the same tests and the same job run on Gloo."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from tests.lab import networks
from tests.lab.joined import Pods
from tests.support import events_of, eventually

JOB = Path(__file__).with_name("job.py")
BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
# From 2.30 on, NCCL lets ranks share a GPU.
SHARING = {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}

pytestmark = pytest.mark.slow
on_gpus = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpus)])
on_cuda = pytest.mark.parametrize("device", [pytest.param("cuda", marks=on_gpus)])


def require_sharing():
    if torch.cuda.nccl.version() < (2, 30):
        pytest.skip("two ranks on one GPU need NCCL 2.30")


@pytest.fixture
def command(tmp_path, device):
    """For two workers: on a GPU each, or else on one together."""

    def words(case, *options):
        if device == "cuda" and torch.cuda.device_count() > 1:
            options += ("--gpus=1",)
        elif device == "cuda":
            require_sharing()
            options += ("--gpus=0.5", *(f"--env={name}={value}" for name, value in SHARING.items()))
        where = ["--name=run", f"--storage-path={tmp_path}", f"--backend={BACKENDS[device]}"]
        return ["trainwire", "run", "--workers=2", *where, *options, JOB, case, device]

    return words


def output_of(words, code=0):
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=280)
    assert done.returncode == code, done.stdout
    return done.stdout


@on_both
@pytest.mark.parametrize("case", ["ddp", "fsdp2"])
def test_two_workers_end_with_the_weights_of_one_process(command, device, case):
    output = output_of(command(case, "--check"))
    assert "passed the check" in output
    assert output.count(f"MATCHES with {BACKENDS[device]}") == 2


@on_both
def test_a_restart_after_a_kill_ends_with_the_same_weights(command, device):
    output = output_of(command("restart", "--max-restarts=1"))
    assert "Rank 1" in output and "SIGKILL" in output
    assert (output.count("RESUMED at step"), output.count("MATCHES")) == (2, 2)


@on_both
def test_progress_takes_the_state_from_the_survivor(command, device, tmp_path):
    assert output_of(command("progress", "--max-restarts=1")).count("MATCHES") == 2
    resumed = events_of(tmp_path / "run", "resumed")[-1]
    assert (resumed["source"], resumed["step"]) == ("memory", 5)


@on_both
def test_a_stuck_job_is_told_which_rank_never_arrived(command, device, tmp_path):
    log = tmp_path / "run/events.jsonl"
    with subprocess.Popen(command("stuck")) as job:
        try:
            eventually(lambda: job.poll() is not None or (log.exists() and '"stuck"' in log.read_text()), 200)
        finally:
            job.terminate()
    verdict = events_of(tmp_path / "run", "stuck")[0]
    assert (verdict["cause"], verdict["ranks"]) == ("never-arrived", [1])
    assert "job.py" in verdict["place"]


@on_both
def test_hosts_that_share_one_device_pass_the_check_and_train(lab, device, tmp_path):
    options = ["--check", f"--backend={BACKENDS[device]}", f"--storage-path={tmp_path}", "--workers-per-host=1"]
    hosts = networks.lan(lab, 3)
    if device == "cuda":
        require_sharing()
        options.append("--gpus=1")
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        for host in hosts:  # the machine's own RDMA cards are no part of the lab
            host.env |= {**SHARING, "NCCL_HOSTID": host.name, "NCCL_NET": "Socket", "CUDA_VISIBLE_DEVICES": first}
    pods = Pods(lab)
    pods.start([*options, JOB, "ddp", device])
    output = pods.wait()[0].output
    assert "3 devices on 3 hosts passed the check" in output, output
    assert ("with NCCL over Socket" if device == "cuda" else "with Gloo") in output
    assert output.count("MATCHES") == 3


@on_both
def test_the_doctor_checks_every_device(device):
    output = output_of(["trainwire", "doctor", "--engine=local", "--collectives", f"--backend={BACKENDS[device]}"])
    devices = torch.cuda.device_count() if device == "cuda" else 1
    assert f"Collectives: {devices} device" in output and "passed the check" in output


@on_cuda
def test_running_out_of_gpu_memory_is_explained(command, device):
    assert "(gpu-out-of-memory)" in output_of(command("out_of_memory"), code=1)


@on_cuda
def test_two_ranks_on_one_gpu_are_explained(device, tmp_path):
    options = ["--workers=2", "--gpus=0.5", "--backend=nccl", f"--storage-path={tmp_path}"]
    assert "(duplicate-gpu)" in output_of(["trainwire", "run", *options, JOB, "ddp", device], code=1)
