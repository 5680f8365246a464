import json
import os
import subprocess
import sys

from tests.support import ROOT, events_of, write
from trainwire._supervisor.project.record import LaunchRecord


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


def test_settings_and_the_scripts_variables_count_and_what_the_job_writes_does_not(tmp_path):
    script = """
        import os, pathlib, time
        print(os.environ.get("LR"), open("rate.json").read())
        os.makedirs(folder := f"outputs/{time.time()}")
        for name in ("state.yaml", "results.json", f"{folder}/config.yaml"):
            pathlib.Path(name).write_text(str(time.time()))
    """
    files = {"train.py": script, "conf/model.yaml": "1", "local.cfg": "1", "rate.json": "1", "log.txt": "1"}
    project = tmp_path / "project"
    for name, text in (files | {".gitignore": "local.cfg"}).items():
        write(project / name, text)

    def changes(*words, rate="0.1"):
        command = [sys.executable, "-m", "trainwire", "run", f"--storage-path={tmp_path}", *words]
        subprocess.run(command, cwd=project, env=os.environ | {"LR": rate}, capture_output=True, check=True)
        notices = [event["text"] for event in events_of(tmp_path / "a", "notice")]
        return [text.partition("last started: ")[2] for text in notices if "last started" in text]

    changes("--name=a", "train.py", "--a", "1", "--b=2")
    changes("--quiet", "--name", "a", "train.py", "--b", "2", "--a=1")
    write(project / "log.txt", "2")
    assert changes("--name=a", "train.py", "--a", "1", "--b=2") == []
    for name in ("conf/model.yaml", "local.cfg", "rate.json"):
        write(project / name, "2")
    assert changes("--name=a", "train.py", "--a", "1", "--b=2", rate="0.5") == [
        "set to another value: LR; the code differs in conf/model.yaml, local.cfg and rate.json"
    ]


def test_a_record_of_format_1_opens():
    stored = (ROOT / "tests/data/launch-format-1.json").read_bytes()
    now = LaunchRecord(
        command=["trainwire", "run", "train.py", "--lr", "0.5"],
        variables=["SEED"],
        values={"SEED": "d473"},
        commit="b" * 40,
        files={"train.py": "2" * 16},
        settings={"local.cfg": "6b86"},
    )
    assert now.changes_since(stored) == (
        "`--lr 0.5` was `--lr 0.1`; set to another value: SEED; "
        "the code differs in train.py (commit aaaaaaaa, now bbbbbbbb)"
    )
