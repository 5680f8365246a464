import json
import re
import zipfile

import msgspec
import pytest

from tests.support import ROOT, events_of, eventually
from trainwire._supervisor.project.results_record import ResultsRecord
from trainwire._supervisor.project.start import StartRecord

PRINTING = """
    import os, sys, helper
    print("sees", helper.WORD, open("config.yaml").read(), os.environ["LR"], os.environ["MODE"], sys.argv[1:])
    assert not open("ds.json").read()
    open("result", "a").write(helper.WORD)
"""


@pytest.mark.parametrize("command", [["train.py"], ["--nproc-per-node=1", "train.py"], ["--", "./go.sh"]])
def test_a_run_is_resumed_with_its_own_command_variables_and_code(project, command):
    project.write("train.py", PRINTING)
    project.write("helper.py", "WORD = 'old'")
    project.write("config.yaml", "1")
    project.write("more.yaml", "deepspeed: ds.json")
    project.write("ds.json", "")
    project.write("go.sh", 'python train.py "$@"')
    assert project.run("run", "--name=a", "--env", "MODE=/fast", *command, "--eos_token", "3", LR="0.5")[0] == 0

    project.write("helper.py", "WORD = 'new'")
    project.write("config.yaml", "2")
    project.write("ds.json", "edited")
    (project.root / "train.py").unlink()
    (project.root / "go.sh").unlink()
    (project.root / "result").unlink()
    code, output = project.run("resume", "a")
    assert code == 0, output
    assert "sees old 1 0.5 /fast ['--eos_token', '3']" in output
    assert "changed since" not in output
    assert (project.root / "result").read_text() == "old"
    assert (project.root / "helper.py").read_text() == "WORD = 'new'"

    assert project.run("resume", "a", "--detach")[0] == 0
    eventually(lambda: len(events_of(project.runs / "a", "run_ended")) == 3)
    assert sum("sees old 1" in event["text"] for event in events_of(project.runs / "a", "output")) == 3


def test_no_secret_is_kept_for_resuming(project):
    project.write("train.py", "import os; print(len(os.environ['HF_TOKEN']))")
    project.write(".env", "A=made-up")
    assert project.run("run", "--name=a", "--env", "HF_TOKEN=made-up", "train.py")[0] == 0
    assert project.run("run", "--name=b", "--env", "HF_TOKEN=", "train.py", "--api-key", "made-up")[0] == 0
    assert not [path for path in project.runs.rglob("*") if path.is_file() and b"made-up" in path.read_bytes()]
    assert ".env" not in zipfile.ZipFile(project.runs / "a" / "code.zip").namelist()
    assert "--env HF_TOKEN: no such variable is set here" in project.run("resume", "a")[1]
    assert "[rank 0] 5" in project.run("resume", "a", HF_TOKEN="again")[1]
    assert "held a secret, which was not kept" in project.run("resume", "b")[1]


@pytest.mark.parametrize(
    "text",
    ["A=1\nB=two words\n", '\ufeff# mine\r\n\r\nexport A = 1 # one\r\nB="two words"', "A=1\nC=words\nB=two ${C}"],
)
def test_an_env_file_is_read_as_people_write_it(project, text):
    (project.root / "vars").write_bytes(text.encode())
    code, output = project.run("run", "--env-file", "vars", "--env", "A=3", "--", "sh", "-c", 'echo "got $A,$B."')
    assert (code, "got 3,two words." in output) == (0, True), output


@pytest.mark.parametrize(
    ("text", "cause"), [("A=1\n\nB: made up\n", "line 3 is not NAME=VALUE"), (None, "No such file")]
)
def test_a_bad_env_file_is_refused_without_its_values(project, text, cause):
    if text:
        project.write("vars", text)
    code, output = project.run("run", "--env-file", "vars", "--", "true")
    assert (code, cause in output, "made up" in output) == (2, True, False), output


def test_plan_says_what_would_travel_and_what_would_not(project):
    for name in ("train.py", ".env", "id_rsa", ".venv/pyvenv.cfg", "data/a/small", "data/b/small"):
        project.write(name, "")
    project.write(".gitignore", "data")
    (project.root / "data/a/large").write_bytes(bytes(2 << 20))

    def planned(*options):
        return {
            file["path"]: file["travels"] for file in json.loads(project.run("plan", "--json", *options)[1])["files"]
        }

    usual = {"train.py": "sent", ".gitignore": "sent", ".env": "private", "id_rsa": "never", ".venv": "never"}
    assert planned() == usual | {"data": "left"}
    assert planned("--include", "data/a") == usual | {"data/a/small": "sent", "data/a/large": "sent", "data/b": "left"}
    assert re.search(r"data +2.0 MiB +git ignores it.*the largest: data/a/large \(2.0 MiB\)", project.run("plan")[1])
    for name, cause in (("id_rsa", "never sent"), ("dat", "no such file"), ("..", "lies outside")):
        assert cause in project.run("plan", "--include", name)[1]


@pytest.mark.parametrize(("kind", "name"), [(StartRecord, "start"), (ResultsRecord, "results")])
def test_version_1_of_the_records_opens_and_a_later_one_is_refused(tmp_path, kind, name):
    text = (ROOT / "tests" / "data" / f"{name}-format-1.json").read_text()
    (tmp_path / f"{name}.json").write_text(text)
    assert msgspec.json.decode(msgspec.json.encode(kind.load(tmp_path))).items() >= json.loads(text).items()
    (tmp_path / f"{name}.json").write_text(text.replace('"format":1', '"format":2'))
    with pytest.raises(ValueError, match="has format 2"):
        kind.load(tmp_path)
