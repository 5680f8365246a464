"""A job that is stopped goes on under the same name, and state is never taken for another training's."""

import json
import os
import re
import signal
import subprocess

import pytest

from tests.support import events_of, write
from tests.torch.trainers.jobs import ONE_THREAD, command, project_in, run, run_in, under_torchrun


def stop_at(folder, step, number, settings):
    words = command(folder, ["--workers=2"], settings | {"pause": 0.15})
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, cwd=project_in(folder), env=os.environ | ONE_THREAD, text=True, **streams) as job:
        assert any(f"STEP 0 {step}\n" in line for line in job.stdout)
        job.send_signal(number)
        return job.communicate(timeout=100)[0]


@pytest.mark.parametrize(
    ("settings", "number"),
    [
        ({"library": "lightning"}, signal.SIGTERM),
        ({"library": "transformers", "lora": True}, signal.SIGINT),
        pytest.param({"library": "lightning"}, signal.SIGINT, marks=pytest.mark.slow),
        pytest.param({"library": "lightning", "strategy": "fsdp2"}, signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param({"library": "transformers", "resume": True}, signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_a_stopped_job_resumes_under_its_name_and_a_finished_one_leaves_nothing(tmp_path, settings, number):
    output = stop_at(tmp_path, 7, number, settings)
    assert re.search(r"resumes from trainer-\w+", output), output
    ended = run(tmp_path, 2, **settings)
    assert ended.result == under_torchrun(tmp_path / "plain", 2, **settings).result
    assert ended.resumptions[-1]["source"] == "checkpoint"
    assert min(ended.steps) == ended.resumptions[-1]["step"] > 7
    assert not list((tmp_path / "runs" / "run").glob("trainer-*"))


def test_other_settings_start_afresh_and_leave_the_state_alone(tmp_path):
    stop_at(tmp_path, 7, signal.SIGTERM, {"library": "transformers"})
    ended = run(tmp_path, 2, library="transformers", steps=2, options={"learning_rate": 0.5})
    assert min(ended.steps) == 0
    assert "is not resumed, since learning_rate was 0.01 and is 0.5" in ended.output
    assert list((tmp_path / "runs" / "run").glob("trainer-*"))


SMALL = """
    import os, sys, torch, transformers
    from transformers import Trainer, TrainingArguments

    ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    class Line(torch.nn.Linear):
        def forward(self, x, labels=None):
            return {"loss": (super().forward(x) - 1).square().mean()}

    class Fault(transformers.TrainerCallback):
        def __init__(self, step):
            self.step = step

        def on_step_begin(self, args, state, control, **_):
            if (state.global_step, ATTEMPT) == (self.step, 0):
                os.kill(os.getpid(), 9)

    def train(folder, first, dies_at=None, **options):
        torch.manual_seed(0)
        rows = [{"x": [float(first + n)]} for n in range(8)]
        options = {"report_to": [], "save_strategy": "no", "logging_steps": 1} | options
        arguments = TrainingArguments(folder, max_steps=6, use_cpu=True, disable_tqdm=True, **options)
        trainer = Trainer(Line(1, 1), arguments, train_dataset=rows, callbacks=[Fault(dies_at)])
        trainer.train()
        print("WEIGHT", first, trainer.model.weight.item(), flush=True)
"""


def run_small(folder, code, *flags):
    write(project_in(folder) / "small.py", SMALL + code)
    words = ["trainwire", "run", "--name=run", f"--storage-path={folder / 'runs'}", "--workers=1", "--max-restarts=1"]
    return run_in(folder, [*words, *flags, "small.py"])


@pytest.mark.parametrize("skips", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_fold_gets_its_own_state_whether_or_not_the_restart_leaves_some_out(tmp_path, skips):
    code = f"""
    for fold in range(3):
        if not ({skips} and ATTEMPT and fold < 2):
            train("out", fold, dies_at=3 if fold == 2 else None)
    train("again", 2)
    """
    ended = run_small(tmp_path, code)
    weights = set(re.findall(r"\] WEIGHT (.*)", ended.output))
    assert sorted(one[0] for one in weights) == ["0", "1", "2"]
    assert [one["step"] for one in ended.resumptions if one["source"] != "start"] == [6, 6] * (not skips) + [3]


def test_the_trackers_runs_go_on(tmp_path):
    code = """
    os.environ.update(WANDB_MODE="offline", WANDB_DIR=".", WANDB_ERROR_REPORTING="false")
    train("out", 0, dies_at=3, report_to=["wandb", "tensorboard"])
    """
    run_small(tmp_path, code)
    folders = [path.name for path in (tmp_path / "project" / "wandb").glob("offline-run-*")]
    assert len(folders) == 2 and len({name.rpartition("-")[2] for name in folders}) == 1
    (curve,) = (tmp_path / "project" / "out" / "runs").iterdir()
    assert len(list(curve.iterdir())) == 2


def test_a_set_up_that_is_not_known_is_named_and_left_alone(tmp_path):
    ended = run_small(tmp_path, '\n    train("out", 0, dies_at=3, auto_find_batch_size=True)')
    assert "cannot resume a job with auto_find_batch_size" in ended.output
    (resumed,) = events_of(tmp_path / "runs" / "run", "resumed")
    assert (resumed["source"], resumed["step"]) == ("loop", 0)


def test_with_no_state_left_it_goes_on_from_the_jobs_own_checkpoint_and_never_from_half_of_one(tmp_path):
    code = """
    from trainwire.torch._trainers import points
    points.Snapshots.is_due = lambda self, step: False  # as for a model that is too large
    save = Trainer._save_rng_state

    def save_or_die(self, folder):
        os.kill(os.getpid(), 9) if (folder, ATTEMPT) == ("out/checkpoint-4", 0) else save(self, folder)

    Trainer._save_rng_state = save_or_die
    print("THERE", sorted(os.listdir("out")) if ATTEMPT else "")
    train("out", 0, save_strategy="steps", save_steps=2)
    """
    ended = run_small(tmp_path, code)
    assert "THERE ['checkpoint-2']" in ended.output
    assert "resumed at step 2 from the job's own checkpoint" in ended.output
    status = run_in(tmp_path, ["trainwire", "status", "--json", tmp_path / "runs" / "run"])
    (failure,) = json.loads(status.output)["failures"]
    assert (failure["resumed_at_step"], failure["steps_lost"]) == (2, 1)
