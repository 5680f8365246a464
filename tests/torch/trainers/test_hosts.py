"""Unchanged jobs on hosts that share no disk."""

import json
import re
import shutil

import pytest

from tests.lab import networks
from tests.lab.schedulers import BatchJob, start_slurm
from tests.lab.ssh import start_sshd
from tests.support import JOBS, events_of, eventually
from tests.torch.progress.jobs import result_in
from tests.torch.trainers.jobs import ONE_THREAD, kill, needs, seeded_faults, under_torchrun

slow = pytest.mark.slow
LORA = {"library": "transformers", "lora": True}


def line(host, flags, settings):
    host.sh("mkdir -p /mnt/project")
    shutil.copy(JOBS / "trainers.py", host.path("/mnt/project"))
    run = "trainwire run --name=run --storage-path=/mnt/runs --env=OMP_NUM_THREADS=1"
    return f"cd /mnt/project; {run} {flags} trainers.py '{json.dumps(settings)}'"


def over_ssh(lab, faults, **settings):
    """The first host only drives, and the last is a spare. A host that asks for it is ended."""
    driver, *others = networks.lan(lab, 4)
    start_sshd(lab)
    flags = f"--hosts={','.join(host.address for host in others)} --workers=2 --workers-per-host=1 --max-restarts=-1"
    started = driver.start(line(driver, flags, settings | {"faults": faults}), **ONE_THREAD)
    alive = {host.name: host for host in others}

    def has_ended():
        for how, name in re.findall(r"HOST (power_off|crash) (\w+)\n", started.output):
            if name in alive:
                getattr(alive.pop(name), how)()
        return started.process.poll() is not None

    eventually(has_ended, 800)
    assert "trainwire: Wrong" not in started.output
    return started.wait().output, events_of(driver.path("/mnt/runs/run"), "resumed")[1:]


def test_every_host_gets_the_jobs_own_checkpoint_even_from_a_dead_first_host(lab, tmp_path):
    settings = LORA | {"resume": True, "pause": 0.03, "options": {"load_best_model_at_end": True}}
    faults = [kill([1], "forward", 7), kill([0], "forward", 14, host="crash")]
    output, resumed = over_ssh(lab, faults, **settings)
    assert result_in(output) == under_torchrun(tmp_path, 2, **settings).result
    assert [(one["source"], one["step"]) for one in resumed] == [("memory", 7), ("memory", 14)]
    offered = re.findall(r"\] OFFERED (\d) out/checkpoint-(\d+) (.*)", output)
    assert sorted(one[:2] for one in offered) == [("0", "10"), ("0", "5"), ("1", "10"), ("1", "5")]
    for _, _, files in offered:
        assert all(name in files for name in ("adapter_model", "optimizer.pt", "rng_state_0", "rng_state_1"))


@slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(LORA | {"resume": True}, id="lora"),
        pytest.param({"library": "lightning", "resume": True}, id="lightning"),
        pytest.param({"library": "lightning", "strategy": "fsdp2"}, id="fsdp2"),
        pytest.param({"library": "transformers", "strategy": "fsdp2"}, id="fsdp2-transformers"),
        pytest.param(LORA | {"zero": 2}, id="zero-2", marks=needs("deepspeed")),
    ],
)
def test_twenty_faults(lab, tmp_path, settings):
    faults, settings = seeded_faults(1, 20, ranks=2, apart=10), settings | {"steps": 230}
    faults[8] = kill([0], "forward", faults[8]["step"], host="power_off")
    output, resumed = over_ssh(lab, faults, **settings)
    assert result_in(output) == under_torchrun(tmp_path, 2, **settings).result
    print("steps lost", lost := [one["steps_lost"] for one in resumed])
    assert len(lost) == 20
    assert settings.keys() & {"strategy", "zero"} or max(lost) <= 1


@slow
def test_a_job_resumes_after_a_slurm_requeue(lab, tmp_path):
    head, _ = networks.lan(lab, 2)
    start_slurm(lab)
    job = BatchJob(lab, line(head, "", LORA | {"pause": 0.1}).replace("--name=run", ""), options="--requeue")
    eventually(lambda: "STEP 0 8" in job.output or job.poll() is not None)
    head.sh(f"scontrol requeue {job.id}")
    assert job.wait().code == 143, job.output
    eventually(lambda: head.sh(f"squeue --noheader --jobs {job.id} --format %T").strip() == "PENDING")
    head.sh(f"scontrol update JobId={job.id} StartTime=now+2")
    output = job.wait().output
    assert result_in(output) == under_torchrun(tmp_path, 2, **LORA).result
    assert re.search(r"resumed at step \d+ from a checkpoint", output) and output.count("STEP 0 8\n") == 2


@slow
def test_a_job_resumes_on_ray(lab, tmp_path):
    head, _ = networks.lan(lab, 2)
    lab.start_ray()
    settings = LORA | {"resume": True}
    output = head.sh(line(head, "--workers=2 --max-restarts=1", settings | {"faults": [kill([1], "forward", 7)]}))
    assert result_in(output) == under_torchrun(tmp_path, 2, **settings).result
    assert "Ray engine" in output and "resumed at step 7 from a surviving rank's memory" in output
