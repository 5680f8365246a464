import pytest
from torch.distributed.run import get_args_parser, parse_args

from tests.support import write
from trainwire._hosts.launchers.ancestry import Ancestor
from trainwire._hosts.launchers.batch import first_host
from trainwire._hosts.launchers.discover import discover
from trainwire._hosts.launchers.job import ANY_RANK, Placing
from trainwire._hosts.launchers.schedulers import Flags
from trainwire._hosts.launchers.torchrun import _SWITCHES
from trainwire._net.pin import Pin

PLACING = Placing(1, 2, 0, 1, 1, Pin(("10.0.0.2",), {}), "10.0.0.1", (), ())
SLURM = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "gpu[07-08]", "MASTER_PORT": "1234"}


def place(command, environ):
    rendezvous = discover(Flags(), command.split(), environ).rendezvous
    return rendezvous.size, rendezvous.rank, rendezvous.place


@pytest.mark.parametrize(
    ("command", "environ"),
    [
        ("torchrun --nnodes 2 --node-rank 1 --master-addr gpu07 --master-port 1234 a.py --nnodes 9", {}),
        ("uv run python -m torch.distributed.run --nnode=2 -r 3 --node_rank=1 --rdzv_endpoint gpu07:1234 -m a", {}),
        ("torchrun a.py", {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_RDZV_ENDPOINT": "gpu07:1234"}),
        ("torchrun --nproc-per-node 8 a.py", SLURM),
    ],
)
def test_torchrun_is_read_and_its_own_parser_agrees_with_the_rewrite(command, environ):
    assert place(command, environ) == (2, 1, "gpu07:1234")
    words = discover(Flags(), command.split(), environ).command(PLACING)
    parsed = parse_args(words[next(i for i, word in enumerate(words) if word.startswith("-") and word != "-m") :])
    assert (parsed.nnodes, parsed.node_rank, parsed.rdzv_endpoint) == ("2", 1, "10.0.0.1:1234")
    assert parsed.training_script_args == (["--nnodes", "9"] if command.endswith("9") else [])


def test_every_switch_of_torchrun_is_known():
    switches = {action.dest.replace("_", "-") for action in get_args_parser()._actions if action.nargs == 0}
    assert switches <= set(_SWITCHES)


def test_accelerates_flags_override_its_config_file(tmp_path):
    text = "machine_rank: 0\nmain_process_ip: 'gpu07'  # head\r\nmain_process_port: 1234\nnum_machines: 2\n"
    command = (
        f"accelerate launch --config_file {write(tmp_path / 'a.yaml', text)} --machine_rank 1 a.py --machine_rank 5"
    )
    assert place(command, {}) == (2, 1, "gpu07:1234")
    words = discover(Flags(), command.split(), {}).command(PLACING)
    assert "--main_process_ip=10.0.0.1" in words
    assert words[-3:] == ["a.py", "--machine_rank", "5"]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[01-03,07],cpu9", "gpu01"), ("cpu9, gpu[1-2]", "cpu9"), ("r[2-3]n[08,10].ib", "r2n08.ib"), ("a b,", "a")],
)
def test_slurm_node_lists(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(
    ("command", "environ", "cause"),
    [
        ("a", SLURM | {"SLURM_STEP_NODELIST": "gpu[01-"}, "node list 'gpu.01-'"),
        ("a", {"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "a"}, "RANK is 2, but WORLD_SIZE is 2"),
        ("a", {"RANK": "0", "WORLD_SIZE": "2"}, "Set MASTER_ADDR"),
        ("torchrun --nnodes 2 --node-rank 2 --master-addr a a.py", {}, "ranks start at 0"),
        ("torchrun --nnodes 2 --rdzv-backend etcd --rdzv-endpoint a a.py", {}, "etcd is not supported"),
        ("torchrun --nnodes 3 a.py", SLURM, "by Slurm there are 2"),
    ],
)
def test_a_broken_description_names_its_cause(command, environ, cause):
    with pytest.raises(ValueError, match=cause):
        place(command, environ)


def test_a_launcher_in_a_one_node_batch_script_is_the_whole_job():
    batch = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_NODELIST": "gpu07"}
    assert place("torchrun --nproc-per-node 4 a.py", batch)[0] == 1


def test_accelerate_with_c10d_needs_no_ranks():
    command = "accelerate launch --num_machines 2 --rdzv_backend c10d --main_process_ip gpu07 a.py"
    assert place(command, {})[1] == ANY_RANK
    assert "--rdzv_backend=static" in discover(Flags(), command.split(), {}).command(PLACING)


@pytest.mark.parametrize(
    ("text", "source"), [("import os, torch.nn as nn", "Slurm"), ("from tensorflow import keras", "TF_CONFIG")]
)
def test_a_platforms_tf_config_does_not_capture_a_pytorch_script(tmp_path, text, source):
    environ = SLURM | {"TF_CONFIG": '{"cluster": {"worker": ["a:1",]}, "environment": null}'}
    assert discover(Flags(), ["python", str(write(tmp_path / "a.py", text))], environ).source == source


def test_torchrun_under_mpirun_in_a_one_node_batch_script_is_still_mpiruns_task():
    batch = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_NODELIST": "gpu07"}
    assert place("torchrun a.py", batch | {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"})[:2] == (2, 1)


def test_open_mpi_5_names_mpiruns_host_even_to_a_task_in_a_container():
    task = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "prterun-gpu-07-130@1"}
    assert discover(Flags(), ["a"], task).rendezvous.leader_hosts == ("gpu-07",)


def test_a_world_size_that_counts_workers_does_not_hide_the_hosts_from_torchrun():
    assert place("torchrun --nproc-per-node 8 a.py", SLURM | {"RANK": "0", "WORLD_SIZE": "16"}) == (2, 1, "gpu07:1234")


@pytest.mark.parametrize("command", ["srun python a.py", "/bin/mpiexec.hydra -n 2 torchrun a.py"])
def test_no_host_is_awaited_where_the_command_starts_the_others(command):
    batch = {"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "gpu[7-8]"}
    with pytest.raises(ValueError, match="it must come first"):
        place(command, batch)


def test_rank_variables_of_another_size_than_the_launchers_stand_with_a_notice():
    environ = SLURM | {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "gpu01"}
    job = discover(Flags(), ["a"], environ, ancestors=[Ancestor("python", environ), Ancestor("slurmstepd", None)])
    assert (job.rendezvous.size, job.rendezvous.rank) == (4, 3)
    assert "this is rank 1 of 2 by Slurm" in job.notice
