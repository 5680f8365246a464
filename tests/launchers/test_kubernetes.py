"""Pods with the variables that Kubeflow's operators give them, and a real torchrun inside."""

import pytest

from tests.lab import networks
from tests.support import JOBS, assert_all_print, write

TORCH = JOBS / "torch_sum.py"
EXEC = "trainwire exec --timeout 20 --"


def trainer_v2(node, workers=1):
    place = {"PET_MASTER_ADDR": "node1", "PET_MASTER_PORT": "23456"}
    return place | {"PET_NNODES": "2", "PET_NPROC_PER_NODE": str(workers), "PET_NODE_RANK": str(node)}


def pytorch_job(node, workers=1):
    place = {"MASTER_ADDR": "node1", "MASTER_PORT": "23456"}
    return trainer_v2(node, workers) | place | {"RANK": str(node), "WORLD_SIZE": str(2 * workers)}


def elastic_pytorch_job(node):
    return {"PET_NNODES": "2:2", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "node1:23456", "PET_RDZV_ID": "a"}


def run_pods(lab, command, variables):
    hosts = networks.hostile(lab)
    return [pod.wait() for pod in [host.start(command, **variables(node)) for node, host in enumerate(hosts)]]


def test_a_pytorch_job_with_several_workers_a_pod_and_a_wrapper_script(lab, tmp_path):
    wrapper = write(tmp_path / "start.sh", "torchrun --no-python sh -c 'echo $RANK/$WORLD_SIZE $MASTER_ADDR'")
    results = run_pods(lab, f"{EXEC} sh {wrapper}", lambda node: pytorch_job(node, workers=2))
    for result, ranks in zip(results, [(0, 1), (2, 3)], strict=True):
        assert all(f"{rank}/4 10.77.0.1\n" in result.output for rank in ranks), result.output


@pytest.mark.slow
@pytest.mark.parametrize("variables", [trainer_v2, elastic_pytorch_job])
def test_torchrun_inside_bash_trains(lab, variables):
    assert_all_print(run_pods(lab, f"{EXEC} bash -c 'cd / && torchrun {TORCH}'", variables), "SUM 3 of 2")


def test_connect_in_torchruns_workers_goes_by_their_own_ranks(lab):
    command = f"torchrun --master-addr 10.77.0.1 {TORCH} --connect"
    assert_all_print(run_pods(lab, command, lambda node: pytorch_job(node, workers=2)), "SUM 10 of 4")


@pytest.mark.parametrize(("workers", "seen"), [(1, "1 2 0"), (8, "1 16 unset")])
def test_the_operators_own_numbers_stay(lab, workers, seen):
    command = f"{EXEC} sh -c 'echo $RANK $WORLD_SIZE ${{LOCAL_RANK-unset}} $MASTER_ADDR $PET_MASTER_ADDR'"
    _, second = run_pods(lab, command, lambda node: pytorch_job(node, workers))
    assert second.output.splitlines()[-1] == f"{seen} 10.77.0.1 10.77.0.1"


def in_container(*gpus):
    """On the host's network and under its name. Empty files stand in for the GPUs' devices."""
    devices = " ".join(f"/dev/nvidia{number}" for number in gpus)
    prepare = f'mount -t tmpfs tmpfs /dev; touch /dev/null {devices}; exec "$@"'
    return f"unshare --pid --fork --mount-proc sh -ec '{prepare}' -"


APART, TOGETHER = ["0/1 on 0", "0/1 on 1"], ["0/2 on 0", "1/2 on 0"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        pytest.param(in_container(0), in_container(1), APART, id="pods with a GPU each"),
        pytest.param(in_container(0), in_container(0), APART, id="pods that share one GPU"),
        pytest.param(in_container(), in_container(), APART, id="pods with no GPU"),
        pytest.param(in_container(0, 1), in_container(2, 3), APART, id="pods with two GPUs each"),
        pytest.param("CUDA_VISIBLE_DEVICES=0", "CUDA_VISIBLE_DEVICES=1", APART, id="tasks bound to a GPU each"),
        pytest.param(in_container(0, 1), in_container(0, 1), TOGETHER, id="containers that see all GPUs"),
        pytest.param("", "", TOGETHER, id="plain processes"),
    ],
)
def test_local_rank_counts_the_processes_that_share_their_gpus(lab, first, second, expected):
    host = networks.lan(lab, 1)[0]
    command = f"{EXEC} sh -c 'echo $LOCAL_RANK/$LOCAL_WORLD_SIZE on $NODE_RANK'"
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "node1"}
    pods = [host.start(f"{prefix} {command}", RANK=str(rank), **job) for rank, prefix in enumerate([first, second])]
    assert [pod.wait().output.splitlines()[-1] for pod in pods] == expected
