"""Which variables travel, and what a login profile can and cannot do to a start."""

import json
import os

import pytest

from tests.support import write
from trainwire._hosts.remote.bootstrap import read_profile
from trainwire._run.config.variables import training_variables

SETTINGS = {
    "NCCL_DEBUG": "WARN",
    "NCCL_IB_PKEY": "1",
    "FI_EFA_USE_DEVICE_RDMA": "1",
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "OMP_NUM_THREADS": "3",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_ENDPOINT": "https://mirror.example/hub",
    "TF_USE_LEGACY_KERAS": "1",
    "PYTHONHASHSEED": "0",
}
OF_THIS_MACHINE = {
    "CUDA_VISIBLE_DEVICES": "0",
    "CUDA_VERSION": "12.4",
    "HF_HOME": "cache",
    "NCCL_IB_HCA": "mlx5_0",
    "NCCL_NET_PLUGIN": "/opt/net.so",
    "XLA_FLAGS": "--xla_gpu_cuda_data_dir=/usr/cuda",
    "MLFLOW_TRACKING_URI": "http://localhost:5000",
    "TF_CONFIG": "{}",
    "RANK": "3",
    "PATH": "bin",
}
SECRETS = {
    "HF_TOKEN": "x",
    "WANDB_API_KEY": "x",
    "MLFLOW_TRACKING_PASSWORD": "x",
    "WANDB_BASE_URL": "https://me:x@wandb.example",
    "TF_VAR_db": "x",
}


def test_settings_travel_and_neither_secrets_nor_what_describes_this_machine():
    assert training_variables(SETTINGS | OF_THIS_MACHINE | SECRETS) == SETTINGS


@pytest.fixture
def profile(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/bash")
    return lambda text: write(tmp_path / ".bash_profile", text)


@pytest.mark.parametrize(
    "text",
    [
        "printf 'Welcome'; echo 'You have mail' >&2; export SITE=\"$VALUE\"",
        'case $- in *i*) ;; *) return ;; esac; export SITE="$VALUE"',
        'read -p "Update? " answer; read answer </dev/tty; export SITE="$VALUE$answer"',
        'export SITE="$VALUE"; exec sh',
        'export SITE="$VALUE"; (while [ ! -e ~/done ]; do sleep 0.1; done) &',
    ],
    ids=["prints", "only if interactive", "prompts", "becomes another shell", "leaves a process"],
)
def test_a_profiles_variables_are_read_whatever_else_it_does(profile, monkeypatch, tmp_path, text):
    monkeypatch.setenv("VALUE", value := "two\nlines \udcff")
    profile(text)
    try:
        assert read_profile(60)["SITE"] == value
    finally:
        (tmp_path / "done").touch()


def test_a_profile_does_not_replace_the_agent_that_ssh_has_forwarded(profile, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", "forwarded")
    profile("export SSH_AUTH_SOCK=own SITE=rack2")
    assert read_profile(60).keys() & {"SSH_AUTH_SOCK", "SITE"} == {"SITE"}


def test_a_profile_that_hangs_is_ended_and_named(profile, tmp_path, capfd):
    profile("echo $$ >~/pid; exec sleep 100")
    assert read_profile(1) == {}
    assert "without its login profile" in json.loads(capfd.readouterr().out)["notice"]
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
