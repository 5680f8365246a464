"""The GPU suite, which `scripts/test-gpu` runs. With `--cpu`, the same tests and the same job run on Gloo."""

import os
import subprocess

import pytest
import torch

from tests.gpu.starts import BACKENDS, JOB, device_options, trainwire_run
from tests.lab import networks
from tests.lab.joined import Pods
from tests.support import events_of, eventually
from tests.torch.trainers import jobs

pytestmark = pytest.mark.slow
on_gpus = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpus)])
on_cuda = pytest.mark.parametrize("device", [pytest.param("cuda", marks=on_gpus)])


@pytest.fixture
def command(tmp_path, device):
    return lambda case, *options: [*trainwire_run(tmp_path, device, *options), JOB, case, device]


def output_of(words, code=0):
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=280)
    assert done.returncode == code, done.stdout
    return done.stdout


@on_both
@pytest.mark.parametrize("case", ["ddp", "fsdp2"])
def test_two_workers_end_with_the_weights_of_one_process(command, device, case):
    output = output_of(command(case))
    assert "Wrong" not in output
    assert output.count(f"MATCHES with {BACKENDS[device]}") == 2


@on_both
def test_a_restart_after_a_kill_ends_with_the_same_weights(command, device):
    output = output_of(command("restart", "--max-restarts=1"))
    assert "Rank 1" in output and "SIGKILL" in output
    assert (output.count("RESUMED at step"), output.count("MATCHES")) == (2, 2)


@on_both
@pytest.mark.parametrize("case", ["progress", "killed_in_all_reduce"])
def test_progress_takes_the_state_from_the_survivor(command, device, tmp_path, case):
    assert output_of(command(case, "--max-restarts=1")).count("MATCHES") == 2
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
        options.append("--gpus=1")
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        for host in hosts:  # the machine's own RDMA cards are no part of the lab
            host.env |= {"NCCL_HOSTID": host.name, "NCCL_NET": "Socket", "CUDA_VISIBLE_DEVICES": first}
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
def test_running_out_of_gpu_memory_is_explained_and_tried_only_twice(command, device, tmp_path):
    output = output_of(command("out_of_memory", "--max-restarts=5"), code=1)
    assert "(gpu-out-of-memory)" in output and "The job asked for 4096.0 GiB more" in output
    assert len(events_of(tmp_path / "run", "attempt_started")) == 2


@on_both
def test_replicas_that_drift_apart_are_named(command, device, tmp_path):
    output_of(command("wrong"))
    assert [one["cause"] for one in events_of(tmp_path / "run", "wrong")] == ["bypassed-wrapper"]


@on_both
def test_a_slow_rank_is_named(command, device, tmp_path):
    output_of(command("slow"))
    verdict = events_of(tmp_path / "run", "steps")[-1]
    assert "Rank 1 on" in verdict["text"] and verdict["cause"] == ("gpu" if device == "cuda" else "compute")


@on_both
@pytest.mark.parametrize("option", ["--compress=fp16", "--compress=powersgd", "--sync-every=4"])
def test_the_options_that_send_fewer_bytes_keep_the_ranks_equal(command, device, option):
    assert output_of(command("fewer_bytes", option)).count("AGREES") == 2


@on_cuda
@pytest.mark.parametrize(
    ("workers", "settings"),
    [
        pytest.param(2, {"library": "transformers"}, id="ddp"),
        pytest.param(2, {"library": "transformers", "strategy": "fsdp2"}, id="fsdp2"),
        pytest.param(2, {"library": "transformers", "zero": 2}, id="zero-2", marks=jobs.needs("deepspeed")),
        pytest.param(
            1, {"library": "lightning", "strategy": "deepspeed_stage_2"}, id="lightning", marks=jobs.needs("deepspeed")
        ),
    ],
)
def test_an_unchanged_trainer_resumes_and_ends_as_under_torchrun(device, tmp_path, workers, settings):
    pytest.importorskip("transformers")
    pytest.importorskip("lightning")
    settings = settings | {"gpu": True, "steps": 12}
    unbroken = jobs.under_torchrun(tmp_path / "a", workers, **settings)
    faults = [jobs.kill([workers - 1], "forward", 7)]
    ended = jobs.run(tmp_path / "b", workers, *device_options(device), faults=faults, **settings)
    assert ended.result == unbroken.result
    assert ended.resumptions[0]["source"] in ("memory", "snapshot")


@on_cuda
def test_two_ranks_on_one_gpu_are_explained(device, tmp_path):
    options = ["--workers=2", "--gpus=0.5", "--backend=nccl", f"--storage-path={tmp_path}"]
    assert "(duplicate-gpu)" in output_of(["trainwire", "run", *options, JOB, "duplicate", device], code=1)
