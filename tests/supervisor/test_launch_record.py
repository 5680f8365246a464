import json
import os
import subprocess
import sys

from tests.support import events_of, write


def test_a_run_records_its_start_without_secrets_and_names_what_changes(tmp_path):
    project, git = write(tmp_path / "project" / "train.py", "pass").parent, "git -c user.name=a -c user.email=a@b"
    subprocess.run(f"git init -q; git add .; {git} commit -qm one", shell=True, cwd=project, check=True)

    def start(*words, **variables):
        command = [sys.executable, "-m", "trainwire", "run", "--name=a", f"--storage-path={tmp_path}", *words]
        done = subprocess.run(command, cwd=project, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    first = ["--env", "KEY=hush", "train.py", "--hub_token", "hush", "--url=https://me:hush@x", "--lr", "0.1"]
    assert "changed since" not in start(*first) + start(*first)
    launch = events_of(tmp_path / "a", "launch")[0]
    assert launch["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project, text=True).strip()
    assert (launch["command"][-2:], "KEY" in launch["variables"]) == (["--lr", "0.1"], True)

    write(project / "train.py", "pass  # edited")
    said = start(*first[:-1], "0.5", NCCL_DEBUG="WARN")
    assert "`--lr 0.5` was `--lr 0.1`; now set: NCCL_DEBUG; the code differs in train.py" in said
    assert json.loads((tmp_path / "a" / "launch.json").read_text())["code"] != launch["code"]
    assert not [path for path in (tmp_path / "a").iterdir() if path.is_file() and b"hush" in path.read_bytes()]


def test_a_trainer_names_the_values_of_its_config_that_have_changed(plain_fit, capsys):
    for rate in (0.1, 0.5):
        plain_fit(lambda config: None, workers=1, config={"optimizer": {"lr": rate}, "data": object()})
    assert "optimizer.lr is 0.5, and was 0.1" in capsys.readouterr().err
