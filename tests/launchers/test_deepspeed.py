"""The rewritten command line. test_real_launchers.py runs it under DeepSpeed itself."""

import json
import subprocess
import sys

import pytest

from tests.support import write
from trainwire._hosts.launchers.deepspeed import chosen_hosts, host_options, through_exec

ALONE = ["--nnodes=1", "--node-rank=0", "--master-addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("before", "script", "kept"),
    [
        ("deepspeed -H hosts --num_gpus=2 --no_ssh -q", "./a.py", "deepspeed -H hosts --num_gpus=2 --no_ssh -q"),
        ("uv run deepspeed --module -inode1", "a", "uv run deepspeed -inode1"),
        ("env A=1 /bin/ds --no_py --master_port 7", "./a.py", "env A=1 /bin/ds --master_port 7"),
    ],
)
def test_each_worker_runs_the_users_script_with_its_arguments(tmp_path, before, script, kept):
    report = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['WORLD_SIZE'], os.environ['OURS']]))"
    write(tmp_path / "a.py", f"#!{sys.executable}\n{report}").chmod(0o755)
    words = through_exec([*before.split(), script, "--module", "two words"], ALONE, {"OURS": "ib*"})
    assert words[:-4] == kept.split()
    worker = [sys.executable, "-u", words[-4], "--local_rank=0", *words[-3:]]
    output = subprocess.check_output(worker, cwd=tmp_path)
    assert json.loads(output) == [["--local_rank=0", "--module", "two words"], "1", "ib*"]


@pytest.mark.parametrize(
    "command",
    ["python a.py --strategy deepspeed", "train deepspeed a.yaml", "python -m a ds", "torchrun a.py deepspeed"],
)
def test_the_word_deepspeed_among_a_commands_arguments_is_left_alone(command):
    assert through_exec(command.split(), [], {}) is None


@pytest.mark.parametrize(
    ("filters", "hosts"), [("--exclude b@c:0", "ac"), ("-i c:0,1@b", "bc"), ("--num_nodes=2 --module", "ab")]
)
def test_its_hostfile_names_the_hosts_of_a_run_through_its_own_filters(tmp_path, filters, hosts):
    (tmp_path / "hosts").write_text("a slots=2\r\n# old\r\nb slots=2\r\nc slots=2\r\n")
    options = host_options(["deepspeed", "-H", f"{tmp_path}/hosts", *filters.split(), "train", "--exclude", "a"], {})
    assert chosen_hosts(options) == [f"{host} slots=2" for host in hosts]
