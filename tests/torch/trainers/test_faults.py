"""An unchanged job ends as under torchrun, bit for bit, wherever it is killed."""

import csv

import pytest

from tests.support import events_of
from tests.torch.trainers.jobs import command, kill, needs, run, run_in, under_torchrun

EVERYWHERE = [
    kill([1], "forward", 2),
    kill([0], "averaged", 4),
    kill([1], "updated", 7),
    kill([0], "validation", 10),
    kill([1], "logged", 12),
    kill([0], "saved", 18),
    kill([1], "end", 0),
]
slow = pytest.mark.slow


def with_(package):
    return [slow, needs(package)]


def rows_in(folder):
    (file,) = (folder / "project" / "logs").rglob("metrics.csv*")
    with file.open() as lines:
        return [{name: value for name, value in row.items() if value} for row in csv.DictReader(lines)]


def test_a_lora_fine_tune_with_early_stopping_loses_no_step(tmp_path):
    settings = {"library": "transformers", "lora": True, "patience": 4, "steps": 40, "resume": True}
    unbroken = under_torchrun(tmp_path / "a", 2, **settings)
    ended = run(tmp_path / "b", 2, faults=EVERYWHERE, **settings)
    assert ended.result == unbroken.result
    assert ended.result["step"] == 25
    assert [one["source"] for one in ended.resumptions] == ["memory"] * 6 + ["snapshot"]
    assert [one["steps_lost"] for one in ended.resumptions] == [0] * 7
    assert sum((ended.steps - unbroken.steps).values()) <= 2 * 6  # a step has two batches
    assert ended.output.count("resumes where it was") == 1
    files = [
        {path.relative_to(one.folder) for path in (one.folder / "project").rglob("*")} for one in (unbroken, ended)
    ]
    assert files[0] == files[1]


def test_a_lightning_model_loses_no_step_and_no_row_of_its_log(tmp_path):
    unbroken = under_torchrun(tmp_path / "a", 2, library="lightning", steps=30)
    ended = run(tmp_path / "b", 2, library="lightning", steps=30, faults=EVERYWHERE, resume=True)
    assert ended.result == unbroken.result
    assert [one["steps_lost"] for one in ended.resumptions] == [0] * 7
    assert rows_in(tmp_path / "b") == rows_in(tmp_path / "a")


@pytest.mark.parametrize(
    ("workers", "settings"),
    [
        pytest.param(2, {"library": "lightning", "strategy": "fsdp2"}, id="fsdp2"),
        pytest.param(1, {"library": "transformers"}, id="one-device", marks=slow),
        pytest.param(2, {"library": "transformers", "strategy": "fsdp2"}, id="fsdp2-transformers", marks=slow),
        pytest.param(2, {"library": "transformers", "zero": 2, "lora": True}, id="zero-2", marks=with_("deepspeed")),
        pytest.param(2, {"library": "transformers", "zero": 3}, id="zero-3", marks=with_("deepspeed")),
        pytest.param(
            2, {"library": "transformers", "lora": True, "quantized": True}, id="qlora", marks=with_("bitsandbytes")
        ),
        pytest.param(1, {"library": "lightning", "loader": {"num_workers": 2}}, id="drawing-in-loaders", marks=slow),
        pytest.param(3, {"library": "transformers"}, id="three-ranks", marks=slow),
        pytest.param(3, {"library": "lightning"}, id="three-ranks-lightning", marks=slow),
        pytest.param(
            2,
            {"library": "transformers", "stream": True, "options": {"accelerator_config": {"dispatch_batches": False}}},
            id="stream",
            marks=slow,
        ),
        pytest.param(
            2,
            {"library": "transformers", "options": {"dataloader_num_workers": 1, "load_best_model_at_end": True}},
            id="best",
            marks=slow,
        ),
        pytest.param(2, {"library": "transformers", "lora": True, "callback": {}}, id="callback", marks=slow),
        pytest.param(
            2,
            {"library": "lightning", "stream": True, "callback": {"save_every": 4}},
            id="stream-lightning",
            marks=slow,
        ),
        pytest.param(2, {"library": "lightning", "manual": True}, id="manual", marks=slow),
        pytest.param(
            1,
            {"library": "lightning", "noisy": False, "loader": {"num_workers": 1, "persistent_workers": True}},
            id="persistent",
            marks=slow,
        ),
    ],
)
def test_each_set_up_ends_as_an_unbroken_run(tmp_path, workers, settings):
    last = workers - 1
    faults = [
        kill([last], "forward", 3),
        kill([0], "updated", 8),
        kill([last], "validation", 12),
        kill([*range(workers)], "begin", 20),
    ]
    unbroken = under_torchrun(tmp_path / "a", workers, **settings)
    ended = run(tmp_path / "b", workers, "--no-fast-ddp", faults=faults, **settings)
    assert ended.result == unbroken.result
    assert len(ended.resumptions) == 4
    assert all(one["source"] in ("memory", "snapshot") for one in ended.resumptions), ended.resumptions


@pytest.mark.parametrize("launcher", [["python"], pytest.param(["torchrun", "--nproc-per-node=2"], marks=slow)])
def test_a_job_below_a_command_resumes_too(tmp_path, launcher):
    settings = {"library": "lightning", "faults": [kill([0], "forward", 9)]}
    unbroken = under_torchrun(tmp_path / "a", len(launcher), library="lightning")
    words = [] if len(launcher) > 1 else ["env"]  # or it would count as a script
    ended = run_in(tmp_path, command(tmp_path, ["--max-restarts=1", "--", *words, *launcher], settings))
    assert ended.result == unbroken.result
    assert ended.resumptions[0]["step"] > 5


def test_turned_off_it_starts_again_and_says_what_was_lost(tmp_path):
    ended = run(tmp_path, 2, "--no-auto-resume", library="lightning", faults=[kill([1], "forward", 9)])
    assert "resumes where it was" not in ended.output
    assert ended.steps[0] == 4
    (resumed,) = events_of(tmp_path / "runs" / "run", "resumed")
    assert (resumed["step"], resumed["steps_lost"]) == (0, 9)
    assert "started again at step 0, so at least 9 steps will be made twice" in ended.output
