"""Which hosts a `trainwire run` joins, by its flags and by its platform's variables."""

import json
import os

import pytest

from tests.support import write
from trainwire import RunConfig
from trainwire._hosts.launchers.joined import group_from_flags, group_from_variables
from trainwire._supervisor.platform import platform_group

TRAINER_V2 = {
    "PET_NNODES": "3",
    "PET_NODE_RANK": "1",
    "PET_MASTER_ADDR": "job-node-0-0.job",
    "PET_MASTER_PORT": "29500",
}
POD = {"KUBERNETES_SERVICE_HOST": "10.96.0.1", "MASTER_ADDR": "job-0", "MASTER_PORT": "23456"}
ELASTIC = {"PET_NNODES": "1:3", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "job-worker-0:23456"}
SKYPILOT = {"SKYPILOT_NODE_IPS": "10.0.0.5\n10.0.0.6\n", "SKYPILOT_NODE_RANK": "1"}
STEP = {
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_PROCID": "1",
    "SLURM_STEP_NODELIST": "gpu[3-4]",
}


def place(group):
    return group.size, group.rank, group.address, group.port


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (TRAINER_V2, (3, 1, "job-node-0-0.job", 29500)),
        (TRAINER_V2 | POD | {"RANK": "1", "WORLD_SIZE": "24"}, (3, 1, "job-node-0-0.job", 29500)),
        (POD | {"RANK": "1", "WORLD_SIZE": "2"}, (2, 1, "job-0", 23456)),
        (ELASTIC, (3, None, "job-worker-0", 23456)),
        (POD | {"PET_NNODES": "4", "JOB_COMPLETION_INDEX": "2"}, (4, 2, "job-0", 23456)),
        (SKYPILOT, (2, 1, "10.0.0.5", 29500)),
        ({"SM_HOSTS": '["algo-2","algo-1"]', "SM_CURRENT_HOST": "algo-2"}, (2, 1, "algo-1", 29500)),
        (STEP, (2, 1, "gpu3", 29500)),
    ],
)
def test_reads_each_platforms_variables(environ, expected):
    assert place(group_from_variables(environ)) == expected


def test_reads_sagemakers_file_in_a_container_without_its_toolkit(tmp_path):
    config = json.dumps({"current_host": "algo-1", "hosts": ["algo-1", "algo-2"]}, indent=1)
    write(tmp_path / "input/config/resourceconfig.json", "").write_text("\ufeff" + config, newline="\r\n")
    group = group_from_variables({"SAGEMAKER_BASE_DIR": str(tmp_path), "TRAINING_JOB_NAME": "tune"})
    assert (place(group), group.job) == ((2, 0, "algo-1", 29500), "tune")


@pytest.mark.parametrize(
    "environ",
    [
        {},
        TRAINER_V2 | {"PET_NNODES": "1"},
        TRAINER_V2 | {"TORCHELASTIC_RUN_ID": "none", "RANK": "9", "WORLD_SIZE": "24"},
        TRAINER_V2 | {"LOCAL_RANK": "0"},
        SKYPILOT | {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"},
        SKYPILOT | {"SKYPILOT_NODE_IPS": "10.0.0.5", "SKYPILOT_NODE_RANK": "0"},
        {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "gpu1"},
        {"JOB_COMPLETION_INDEX": "3", "KUBERNETES_SERVICE_HOST": "10.96.0.1"},
        STEP | {"SLURM_STEP_NUM_TASKS": "4"},
        STEP | {"SLURM_PTY_PORT": "40000"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "gpu[3-4]"},
    ],
)
def test_waits_for_nobody_on_one_pod_or_inside_another_launchers_task(environ):
    assert group_from_variables(environ) is None


@pytest.mark.parametrize(
    ("environ", "config"),
    [
        ({"RAY_ADDRESS": "head:6379"}, {}),
        ({"TRAINWIRE_ENGINE": "local"}, {}),
        ({}, {"engine": "local"}),
        ({}, {"hosts": "gpu1"}),
    ],
)
def test_another_engine_leaves_a_pod_to_itself(monkeypatch, environ, config):
    for name, value in TRAINER_V2.items():
        monkeypatch.setenv(name, value)
    assert platform_group(RunConfig(), None).size == 3
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    assert platform_group(RunConfig(**config), None) is None


def test_neither_a_terminal_nor_a_broken_variable_makes_a_pod_train_alone(monkeypatch):
    for name, value in TRAINER_V2.items():
        monkeypatch.setenv(name, value)
    terminal, own_input = os.openpty(), os.dup(0)
    os.dup2(terminal[1], 0)  # as in a pod with `tty: true`
    try:
        assert platform_group(RunConfig(), None).size == 3
    finally:
        os.dup2(own_input, 0)
        for descriptor in (*terminal, own_input):
            os.close(descriptor)
    monkeypatch.setenv("PET_NODE_RANK", "three")
    with pytest.raises(ValueError, match="three"):
        platform_group(RunConfig(), None)


def test_flags_win_over_variables_which_fill_in_the_rest():
    assert place(group_from_flags({"master-addr": "[fd00::1]:99"}, TRAINER_V2)) == (3, 1, "fd00::1", 99)
    assert place(group_from_flags({"nnodes": "2", "master-addr": "a"}, {"JOB_COMPLETION_INDEX": "1"}))[:2] == (2, 1)
    assert group_from_flags({"standalone": "1"}, TRAINER_V2).size == 1
    group = group_from_flags({"nproc-per-node": "8"}, SKYPILOT)
    assert (group.size, group.workers) == (2, "8")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"nnodes": "2"}, "needs --master-addr"),
        ({"node-rank": "1"}, "needs --nnodes"),
        ({"nnodes": "two", "master-addr": "a"}, "not a whole number"),
        ({"nnodes": "3:2", "master-addr": "a"}, "lower number first"),
        ({"nnodes": "2", "node-rank": "2", "master-addr": "a"}, "ranks start at 0"),
        ({"nnodes": "2", "rdzv-backend": "etcd", "rdzv-endpoint": "a"}, "etcd is not supported"),
        ({"nnodes": "2", "standalone": "1"}, "means one host"),
    ],
)
def test_flags_that_make_no_sense_are_refused_with_the_cause(flags, cause):
    with pytest.raises(ValueError, match=cause):
        group_from_flags(flags, {})
