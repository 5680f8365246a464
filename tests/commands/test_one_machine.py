"""Commands on this machine. A shell stands in for a launcher where PyTorch would add nothing but seconds."""

import re
import signal

import psutil
import pytest

from tests.support import events_of, eventually, json_in

LAUNCH = """
    #!/bin/bash
    launch() {
        for rank in 0 1; do
            RANK=$rank LOCAL_RANK=$rank WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 setsid ${PYTHON:-python} "$@" &
        done
        wait -n && wait -n
    }
"""
RESUMING = """
    import os, pathlib, tempfile, trainwire
    checkpoint, rank = trainwire.get_checkpoint(), trainwire.get_context().get_world_rank()
    print("rank", rank, "resumes" if checkpoint else "begins")
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, f"part{rank}").touch()
        trainwire.report({"loss": 1}, trainwire.Checkpoint.from_directory(folder))
    trainwire.get_all_reported_checkpoints()
    if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), 9)
"""
SAVING = """
    import os, signal, sys, time
    def save(*_):
        time.sleep(0.5)
        open("saved" + os.environ["RANK"], "w").close()
        sys.exit()
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGINT, save)
    open("ready" + os.environ["RANK"], "w").write(str(os.getpid()))
    time.sleep(600)
"""


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_the_workers_below_a_script_are_ranks_that_checkpoint_and_are_restarted_though_it_exits_with_0(project):
    project.write("train.py", RESUMING)
    project.write("go.sh", LAUNCH + "    launch train.py\n    echo after $NNODES $NODE_RANK $PET_NPROC_PER_NODE")
    code, output = project.run("run", "--name=a", "--max-restarts=1", "--keep=1", "go.sh")
    assert code == 0, output
    assert "Rank 1 on" in output and "was killed by SIGKILL" in output and "after 1 0 1" in output
    assert all(f"[rank {rank}] rank {rank} {word}" in output for rank in (0, 1) for word in ("begins", "resumes"))
    assert "going on with" not in output
    status = json_in(project.run("status", "a", "--json")[1])
    assert (status["workers"], status["restarts"], len(status["checkpoints"])) == (2, 1, 1)
    assert [rank["state"] for rank in status["ranks"]] == ["finished", "finished"]


def test_a_script_runs_one_job_after_another_and_may_outlive_a_failure(project):
    project.write("job.py", "import sys, trainwire; trainwire.report({'job': sys.argv[1]}); assert sys.argv[1] != '2'")
    project.write("go.sh", LAUNCH + "    for job in 1 2 3; do launch job.py $job; wait; done; sleep 1; touch merged")
    code, output = project.run("run", "--name=a", "./go.sh")
    assert code == 0, output
    assert (project.root / "merged").exists()
    assert re.search("the command goes on after a failure. Rank . on .* raised AssertionError", output)
    assert sorted(event["metrics"]["job"] for event in events_of(project.runs / "a", "report")) == [*"112233"]


@pytest.mark.parametrize(
    ("line", "headline"),
    [
        ("launch -c 'pass'; exit 3", "The command on .* exited with code 3."),
        ("launch -c 'import missing'", "Rank . on .* raised ModuleNotFoundError: No module named 'missing'"),
        ("launch -c 'import sys; sys.exit(\"no data\")'", "Rank . on .* raised SystemExit: no data"),
        ("python -c '1 / 0'", "The command on .* exited with code 1, after: ZeroDivisionError: division by zero"),
        ("trian", "exited with code 127, after: .*trian: command not found"),
    ],
)
def test_a_failure_is_headlined_by_its_cause(project, line, headline):
    project.write("go.sh", f"{LAUNCH}    {line}")
    code, output = project.run("run", "--name=a", "./go.sh")
    assert code == 1, output
    assert re.search(headline, events_of(project.runs / "a", "failure")[0]["summary"])


@pytest.mark.parametrize("command", [["train.py"], ["go.sh"]])
def test_an_error_that_hydra_prints_is_the_headline_and_its_traceback_shows_once(project, command):
    project.write(
        "train.py",
        """
        import hydra, os
        @hydra.main(version_base="1.3")
        def main(config):
            if os.environ["RANK"] == "0":
                raise KeyError("rate")
        main()
        """,
    )
    project.write("go.sh", LAUNCH + "    launch train.py")
    code, output = project.run("run", *command)
    assert code == 1
    assert "raised KeyError: 'rate'" in output and "SystemExit" not in output and "TF_CONFIG" not in output
    assert output.count("Traceback") == 1


@pytest.mark.parametrize(("how", "state"), [("stop", "stopped"), ("ctrl-c", "interrupted"), ("term", "preempted")])
def test_the_workers_save_on_a_signal_and_the_script_goes_no_further(project, how, state):
    project.write("train.py", SAVING)
    project.write("go.sh", LAUNCH + "    launch train.py; sleep 5; touch uploaded")
    with project.start("run", "--name=a", "./go.sh") as run:
        eventually(lambda: len(list(project.root.glob("ready*"))) == 2)
        if how == "stop":
            assert project.run("stop", "a")[0] == 0
        else:
            run.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGTERM)
        output = run.communicate(timeout=60)[0]
    assert sorted(path.name for path in project.root.glob("[su]*")) == ["saved0", "saved1"], output
    assert json_in(project.run("status", "a", "--json")[1])["state"] == state


def test_nothing_of_a_command_outlives_a_driver_that_is_killed(project):
    project.write("train.py", SAVING)
    project.write("go.sh", LAUNCH + "    (setsid sleep 600 & echo $! >ready2); launch train.py")
    with project.start("run", "./go.sh") as run:
        eventually(lambda: len([path for path in project.root.glob("ready*") if path.read_text()]) == 3)
        run.kill()
    eventually(lambda: all(has_ended(int(path.read_text())) for path in project.root.glob("ready*")))


def test_what_a_command_leaves_running_when_it_succeeds_is_left_alone(project):
    assert (
        project.run("run", "--", "sh", "-c", "(while [ ! -e go ]; do sleep 0.1; done; touch done) >/dev/null &")[0] == 0
    )
    (project.root / "go").touch()
    eventually((project.root / "done").exists)


def test_a_worker_that_cannot_import_this_trainwire_is_still_watched(project):
    project.write("other/msgspec.py", "")
    project.write("go.sh", LAUNCH + "    export PYTHONPATH=$PWD/other:$PYTHONPATH; launch -c '{}[1]'")
    code, output = project.run("run", "--name=a", "./go.sh")
    assert code == 1
    assert re.search(r"^Rank . on .* raised KeyError: 1", output, re.MULTILINE), output


@pytest.mark.parametrize(
    ("words", "refusal"),
    [
        (["trian"], "there is no script or command trian"),
        (["crlf.sh"], "has Windows line ends"),
        (["srun", "python", "train.py"], "leave out srun"),
    ],
)
def test_a_command_that_cannot_work_is_refused(project, words, refusal):
    (project.root / "crlf.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    code, output = project.run("run", "--", *words)
    assert (code, refusal in output) == (2, True), output


def test_a_launcher_that_is_told_of_other_hosts_does_not_quietly_train_here_alone(project):
    project.write("go.sh", "torchrun --nnodes 2 --node-rank 0 --master-addr 127.0.0.1 --no-python touch trained")
    code, output = project.run("run", "go.sh")
    assert (code, "torchrun is told of 2 hosts, and trainwire of none" in output) == (1, True), output
    assert not (project.root / "trained").exists()


LIBRARIES = """
    import lightning, torch, transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(1, 1)

        def training_step(self, batch):
            self.log("own_loss", loss := self.model(**batch)["loss"])
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    data = [{"x": torch.ones(1)}] * 8
    settings = transformers.TrainingArguments("out", max_steps=2, logging_steps=1, use_cpu=True, save_strategy="no")
    transformers.Trainer(Model(1, 1), settings, train_dataset=data).train()
    trainer = lightning.Trainer(max_steps=2, log_every_n_steps=1, logger=False, enable_checkpointing=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(data))
"""


def test_the_metrics_of_transformers_and_lightning_show_with_no_code(project):
    project.write("train.py", LIBRARIES)
    code, output = project.run("run", "--name=a", "--", "python", "train.py")
    assert code == 0, output
    firsts = [next(iter(event["metrics"])) for event in events_of(project.runs / "a", "report")]
    assert firsts == ["loss", "loss", "train_loss", "own_loss", "own_loss"]
    assert "own_loss=" in project.run("status", "a")[1]


def test_a_lone_python_gets_its_prompt_and_goes_on_where_nobody_can_answer(project):
    project.write("train.py", "x = 41\nbreakpoint()\nprint('on', x)\nbreakpoint()\nprint('end')")
    code, output = project.run("run", "--", "python", "train.py", typed="x += 1\nc\n")
    assert code == 0, output
    assert "[rank 0] (Pdb)" in output and "on 42" in output and "end" in output
    assert "there is no input to read, so it goes on" in output


def test_a_launcher_that_is_killed_ends_the_attempt_though_its_workers_live(project):
    project.write("train.py", SAVING)
    project.write("go.sh", LAUNCH + "    launch train.py & until [ -e ready1 ]; do sleep 0.1; done; kill -9 $$")
    code, output = project.run("run", "./go.sh")
    assert code == 1
    assert re.search("The command on .* was killed by SIGKILL", output), output
