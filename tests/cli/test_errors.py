"""An error is shown as what it is, and in its own words."""

import ipaddress
import logging
import os
import re
import socket
import subprocess
import sys

import pytest

import trainwire
from tests.cli.test_run import run
from tests.support import write
from trainwire import RunConfig
from trainwire._cli.main import build_parser, main
from trainwire._cli.options import scaling_config
from trainwire._hosts.launchers.joined import HostGroup
from trainwire._supervisor.context import Inputs
from trainwire._supervisor.joined.host import HostCommand
from trainwire._supervisor.trainer import Trainer

WORDS = "workers_per_host exclude_head hang_timeout_s num_workers=2 fits"


def test_a_scripts_own_words_are_not_turned_into_flags(tmp_path):
    script = f"import trainwire; trainwire.annotate({WORDS!r}); raise KeyError({WORDS!r})"
    result = run(tmp_path, "--name", "exclude_head", "--max-restarts", "1", write(tmp_path / "a.py", script))
    assert result.stderr.count(f"raised KeyError: '{WORDS}'") == 2
    assert f"notes info: {WORDS}" in result.stderr
    assert "--" not in result.stderr.replace(str(tmp_path), "")


def test_a_refusal_quotes_the_user_as_typed(tmp_path):
    assert "there is no script exclude_head.py" in run(tmp_path, "exclude_head.py").stderr


def test_our_own_advice_names_flags_on_the_command_line_and_arguments_in_python(capsys):
    assert main(["plan", "--workers", "3", "--workers-per-host", "2"]) == 2
    assert "--workers-per-host 2 does not divide --workers 3." in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"ScalingConfig\(workers_per_host=2\) does not divide num_workers=3"):
        trainwire.ScalingConfig(num_workers=3, workers_per_host=2)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ([], "check whether hosts can train together"),
        (["train.py"], "Did you mean `trainwire run train.py`?"),
        (["run", "--no-python", "go.sh"], "trainwire run -- torchrun --no-python"),
        (["run", "--max-restarts", "-5", "train.py"], "'-5' is not a whole number, or -1"),
        (["run", "--gpus", "-1", "train.py"], "--gpus: '-1' is not a number from 0 up"),
    ],
)
def test_a_newcomers_slip_gets_advice(words, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(words))
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize("bug", [float, ipaddress.ip_address], ids=["built-in", "library"])
def test_a_value_error_that_is_a_bug_is_not_called_bad_usage(monkeypatch, bug):
    monkeypatch.setattr("trainwire._cli.command_job.Path", bug)
    with pytest.raises(ValueError, match="train"):
        main(["run", "train.py"])


def test_an_os_error_from_elsewhere_is_not_blamed_on_the_run_directory(tmp_path):
    first = tmp_path / "first"
    first.mkdir()
    trainer = Trainer(
        lambda: None,
        run_config=trainwire.RunConfig("run", tmp_path),
        resume_from_checkpoint=trainwire.Checkpoint(first),
    )
    (first / "weights").symlink_to(tmp_path / "gone")
    with pytest.raises(OSError, match="first/weights"):
        trainer.fit()


def test_an_os_error_in_the_run_directory_is_blamed_on_it(tmp_path):
    (folder := tmp_path / "runs" / "full").joinpath("network.json").mkdir(parents=True)  # which only informs
    script = f"import os; os.system('rm -rf {folder}/.staging-*'); raise RuntimeError"
    result = run(tmp_path, "--name", "full", "--max-restarts", "1", write(tmp_path / "a.py", script))
    assert result.returncode == 1
    assert f"Cannot use the run directory {folder}: No such file or directory." in result.stderr


def test_an_error_points_to_a_command_that_every_user_has():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        place = ["--nnodes=2", "--node-rank=0", "--master-addr=127.0.0.1", f"--master-port={taken.getsockname()[1]}"]
        command = [sys.executable, "-m", "trainwire", "exec", *place, "--timeout=1", "--", "true"]
        result = subprocess.run(command, capture_output=True, text=True)
    assert "trainwire explain port-in-use" in result.stderr
    assert "docs/" not in result.stderr


def test_the_debug_log_covers_the_workers_and_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINWIRE_SECRET", "hunter2")
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    script = write(tmp_path / "a.py", "import os\nos.environ['KEY'] = 'hunter2'")
    log = run(tmp_path, "--debug", script, "--token=hunter2").stderr
    assert f"nothing is imported ahead of the script: {script}:2 uses environ" in log
    assert re.search(r"^\[rank 0\] .* debug trainwire\.", log, re.MULTILINE)
    assert "hunter2" not in log


@pytest.mark.parametrize(("value", "is_on"), [("1", True), ("0", False)])
def test_a_variable_switches_a_trainers_debug_log(tmp_path, value, is_on):
    code = "from trainwire._supervisor.trainer import Trainer; Trainer(lambda: None).fit()"
    env = {**os.environ, "HOME": str(tmp_path), "TRAINWIRE_DEBUG": value}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True)
    assert ("rank 0 is process" in result.stderr) == is_on


def test_the_debug_log_reaches_the_users_own_handlers(plain_fit, caplog):
    caplog.set_level(logging.DEBUG, "trainwire")
    plain_fit(lambda: None, workers=1)
    assert "rank 0 is process" in caplog.text


@pytest.mark.parametrize("option", ["--no-python", "--run-path", "--virtual-local-rank"])
def test_an_option_of_torchrun_that_run_cannot_honour_is_refused_by_name(option, tmp_path):
    (tmp_path / "train.py").write_text("print('trained')")
    command = [sys.executable, "-m", "trainwire", "run", option, "train.py"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout, option in ended.stderr) == (2, "", True)


@pytest.mark.parametrize(("conf", "least_s"), [("", 1800), ("timeout=60", 1800), ("a=1, join_timeout=7200", 7200)])
def test_late_hosts_are_awaited_for_no_less_time_than_under_torchrun(conf, least_s):
    arguments = build_parser().parse_args(["run", "--nnodes=2", f"--rdzv-conf={conf}", "train.py"])
    command = HostCommand(HostGroup("", 2), "", None, scaling_config(arguments), RunConfig(), Inputs())
    assert command.rendezvous.timeout_s >= least_s
