"""Real launchers, on SSH hosts that share no disk and on whose network every guess is wrong."""

import importlib.util
import re

import pytest

from tests.lab import Lab, networks, schedulers, unavailable
from tests.lab.schedulers import BatchJob, start_slurm
from tests.lab.ssh import HOME, start_sshd
from tests.support import ROOT, assert_all_print, json_in, require, write

TRAINING = """
    import os, sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    torch.manual_seed(dist.get_rank())
    for step in range(5):
        if (step, dist.get_rank(), os.environ.get("TORCHELASTIC_RESTART_COUNT"), sys.argv[-1]) == (3, 1, "0", "kill"):
            os.kill(os.getpid(), 9)
        (gradient,) = torch.autograd.grad(model(torch.randn(2, 4)).square().mean(), model.weight)
        dist.all_reduce(gradient)
        model.weight.data -= 0.1 * gradient
    print("TRAINED by", dist.get_world_size(), os.environ.get("ACCELERATE_MIXED_PRECISION"), os.environ.get("OWN"))
    if dist.get_rank() == 0:
        open("model", "w").write(str(model.weight.tolist()))
    dist.destroy_process_group()
"""
SPAWNING = """
    import torch

    def train(rank):
        torch.distributed.init_process_group("gloo", "tcp://localhost:12355", rank=rank, world_size=2)

    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""
OLD_HOSTS = "num_machines: 4\nnum_processes: 4\nmachine_rank: 0\nmain_process_ip: old\nmain_process_port: 1\n"
FILES = {
    "train.py": TRAINING,
    "go.sh": 'PYTHONPATH=. torchrun --nnodes $NNODES --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR train.py "$@"',
    "cpu.yaml": f"distributed_type: MULTI_CPU\nuse_cpu: true\nmixed_precision: bf16\n{OLD_HOSTS}",
    "fsdp.yaml": "distributed_type: FSDP\nnum_processes: 2\nmixed_precision: bf16\nfsdp_config: {fsdp_version: 2}\n",
    "hostfile": "old1 slots=1\nold2 slots=1\nold3 slots=1\n",
    ".deepspeed_env": "OWN=deepspeed's\n",
}


@pytest.fixture(scope="module")
def site():
    require(not unavailable(), unavailable())
    with Lab() as lab:
        networks.hostile(lab)
        lab.plug(laptop := lab.host("laptop", member=False), "eth0", "lan", "10.77.0.9/24")
        lab.laptop, lab.names = laptop, start_sshd(lab, [*lab.hosts, laptop]).rpartition(",")[0]
        yield lab


def fill(host, name, more=None):
    for file, text in (FILES | (more or {})).items():
        write(host.path(f"/mnt/{name}/{file}"), text)
    return f"cd /mnt/{name};"


def run(site, name, words, more=None):
    return site.laptop.run(f"{fill(site.laptop, name, more)} trainwire run --name {name} --hosts {site.names} {words}")


@pytest.fixture(scope="module")
def torchruns_model(site):
    site.laptop.sh(
        f"{fill(site.laptop, 'plain')} torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29500 train.py"
    )
    return site.laptop.path("/mnt/plain/model").read_text()


@pytest.mark.parametrize(
    ("name", "command", "settings"),
    [
        ("torchrun", "torchrun --standalone --max-restarts 1 train.py kill", "None None"),
        ("script", "--max-restarts 1 ./go.sh kill", "None None"),
        ("accelerate-default", "accelerate launch train.py", "bf16 None"),
        ("accelerate-fsdp", "accelerate launch --config_file fsdp.yaml train.py", "bf16 None"),
        ("deepspeed", "--hostfile hostfile train.py", "None deepspeed's"),
        ("python", "python train.py", "None None"),
    ],
)
def test_a_command_keeps_its_meaning_on_our_hosts_and_its_model_comes_home(
    site, torchruns_model, name, command, settings
):
    if name == "deepspeed":
        program = schedulers.installed("deepspeed/bin/deepspeed")
        command = f"--env PYTHONPATH={program.parent.parent} --env DS_ACCELERATOR=cpu {program} {command}"
    write(site.laptop.path(f"{HOME}/.cache/huggingface/accelerate/default_config.yaml"), FILES["cpu.yaml"])
    result = run(site, name, command)
    assert result.code == 0, result.output
    assert sorted(re.findall(r"\[rank (.)\] TRAINED by (.*)", result.output)) == [(r, f"2 {settings}") for r in "01"]
    assert ("Rank 1 on node2 was killed by SIGKILL" in result.output) == command.endswith("kill")
    assert site.laptop.path(f"/mnt/{name}/model").read_text() == torchruns_model
    assert result.output.endswith(f"are in /mnt/{name}/model\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("python spawn.py", "a process group that holds only this host's workers"),
        ("torchrun --standalone train.py", "A launcher in the command is told to use one host"),
        (
            "python -c 'import torch; torch.optim.SGD([torch.ones(1)]).step()'",
            "one Python on each host, with no launcher",
        ),
    ],
)
def test_hosts_that_train_alone_are_an_error(site, line, cause):
    result = run(site, f"alone{len(line)}", "--max-restarts 3 alone.sh", {"alone.sh": line, "spawn.py": SPAWNING})
    assert result.code == 1, result.output
    assert "node1 and node2 each train alone" in result.output and cause in result.output
    assert "restarting" not in result.output


def test_a_rank_on_another_host_is_debugged_from_the_terminal_while_the_others_wait_without_a_verdict(site):
    waiting = """
        import os, trainwire, trainwire.collective
        rank = int(os.environ["RANK"])
        trainwire.report({})
        if rank == 1:
            breakpoint()
        trainwire.collective.barrier()
    """
    typing = "(until grep -qs Pdb said; do sleep 0.1; done; echo 'p rank + 41'; sleep 6; echo c)"
    start = fill(site.laptop, "debugged", {"train.py": waiting})
    result = site.laptop.run(f"{start} {typing} | trainwire run --hosts {site.names} --hang-timeout 4 train.py >said")
    assert result.code == 0, result.output
    assert "[rank 1] 42\n[rank 1] (Pdb) " in site.laptop.path("/mnt/debugged/said").read_text()


def test_a_launcher_that_is_started_on_each_host_keeps_its_own_hosts(site, torchruns_model):
    start, _ = (fill(host, "each") for host in site.hosts)
    command = "torchrun --nnodes 2 --node-rank $NODE_RANK --master-addr $HEAD_ADDR train.py"
    assert_all_print(site.run_each(f"{start} trainwire run -- {command}"), "TRAINED by 2")
    assert site.hosts[0].path("/mnt/each/model").read_text() == torchruns_model


@pytest.mark.parametrize("engine", ["ray", "slurm"])
def test_a_script_is_restarted_on_a_cluster_and_the_results_of_both_hosts_come_home(lab, torchruns_model, engine):
    here, _ = networks.lan(lab, 2)
    start = fill(here, "project", {"go.sh": FILES["go.sh"] + " && head -c 9 /dev/zero >from$NODE_RANK"})
    command = f"{start} trainwire run --name a --nnodes 2 --max-restarts 1 ./go.sh kill && rm from1 && trainwire pull a"
    lab.start_ray() if engine == "ray" else start_slurm(lab)
    result = (here.start(command) if engine == "ray" else BatchJob(lab, command)).wait()
    assert result.code == 0, result.output
    assert "Rank 1 on node2 was killed by SIGKILL" in result.output
    assert here.path("/mnt/project/model").read_text() == torchruns_model
    assert here.path("/mnt/project/from1").read_bytes() == bytes(9)


def test_the_readmes_example_fine_tunes_a_model_and_brings_the_adapter_home(site):
    from huggingface_hub import constants, try_to_load_from_cache

    require(importlib.util.find_spec("trl"), "needs trl")
    require(try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"), "run scripts/model")
    files = {path.name: path.read_text() for path in (ROOT / "examples" / "finetune").glob("*.*")}
    offline = f"--env HF_HUB_CACHE={constants.HF_HUB_CACHE} --env HF_HUB_OFFLINE=1"
    [shown] = re.findall(r"^trainwire run (-- .*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    command = f"{offline} {shown} --steps 4"
    start = fill(site.laptop, "finetune", files)
    result = site.laptop.start(f"{start} trainwire run --name finetune --hosts {site.names} {command}").wait(280)
    assert result.code == 0 and "Wrong" not in result.output, result.output
    assert site.laptop.path("/mnt/finetune/out/adapter/adapter_model.safetensors").stat().st_size > 1 << 20
    losses = json_in(site.laptop.sh("trainwire show finetune --json"))["metric_ranges"]["loss"]
    assert losses["last"] < losses["highest"]
