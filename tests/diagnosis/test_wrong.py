"""Real jobs of two ranks: those that learn the wrong thing are named with their cause, and healthy ones never."""

import json
import re

import pytest

from tests.diagnosis.runs import run, trainwire
from tests.jobs.wrong_faults import FAULTS
from tests.jobs.wrong_healthy import HEALTHY
from tests.support import JOBS, events_of

CAUSES = {
    "forward_bypasses_wrapper": "bypassed-wrapper",
    "second_model_bypasses_wrapper": "bypassed-wrapper",
    "no_sync_off_by_one": "not-averaged",
    "plateau_on_local_loss": "settings-differ",
    "resume_on_rank_zero": "loaded-by-some",
    "unfrozen_after_wrapping": "unfrozen-after-wrapping",
    "adapter_patched_into_forward": "bypassed-wrapper",
    "clipped_by_local_norm": "gradients-differ",
    "no_distributed_sampler": "whole",
    "stream_not_split": "stream",
    "batch_sampler_ignores_rank": "whole",
    "sampler_thinks_it_is_alone": "share",
    "no_set_epoch": "no-set-epoch",
    "set_epoch_misses_batch_sampler": "no-set-epoch",
    "cycle_replays_first_epoch": "replayed",
    "all_labels_ignored": "loss",
    "silent_clip_normalised": "input",
    "square_root_of_zero": "gradient",
    "adam_in_half_precision": "update",
    "group_left_out_of_optimizer": "no-optimizer",
    "optimizer_made_before_sharding": "stale-optimizer",
    "weight_replaced_after_optimizer": "replaced",
    "checkpoint_cuts_gradient": "cut-off",
    "every_rank_saves_checkpoint": "one-file",
    "every_rank_writes_results": "one-file",
    "sampler_seed_differs": "seeds-differ",
    "code_edited_during_start": "unlike-start",
}
MISSED = ["loss_weights_outside_wrapper", "every_rank_appends_scalars", "data_set_shuffled_per_rank"]
BEGINNINGS = {"all_labels_ignored": (20, [1]), "silent_clip_normalised": (12, [1]), "square_root_of_zero": (25, [0])}
QUICK = {"no_sync_off_by_one", "stream_not_split", "square_root_of_zero", "group_left_out_of_optimizer"}
QUICK |= {"no_set_epoch", "every_rank_writes_results", "code_edited_during_start"}
QUICK |= {"local_sgd_by_hand", "gan", "frozen_layers", "overfit_one_batch", "tensor_parallel"}
FAULTY = JOBS / "wrong_faults.py"
NOISY = """
import hashlib, torch
torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
layers = torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
for x in torch.utils.data.DataLoader(torch.randn(160, 8), 4, shuffle=True):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
state = [*(one.tolist() for one in model.parameters()), torch.get_rng_state().tolist()]
collectives = torch.distributed.group.WORLD._get_sequence_number_for_group()
print("STATE", hashlib.sha256(repr(state).encode()).hexdigest(), collectives)
"""
DIVERGING = """
import torch, trainwire.torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
progress = trainwire.torch.Progress(model=model, optimizer=optimizer, save_every=2)
for _ in progress.epochs(1):
    for x in progress.batches(torch.utils.data.DataLoader(torch.ones(12, 2))):
        optimizer.zero_grad()
        model(x * (float("nan") if progress.step == 5 else 1)).sum().backward()
        optimizer.step()
"""


def each(names):
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in names]


def test_the_manuals_count_of_faults_is_that_of_this_file():
    assert sorted(FAULTS) == sorted([*CAUSES, *MISSED])
    assert f"names {len(CAUSES)} with" in " ".join((JOBS.parents[1] / "docs/performance.md").read_text().split())


@pytest.mark.parametrize("name", each(CAUSES))
def test_a_silent_fault_is_named_with_its_cause(tmp_path, name):
    run(tmp_path, FAULTY, name)
    (finding,) = events_of(tmp_path / "run", "wrong")
    assert finding["cause"] == CAUSES[name]
    if name in BEGINNINGS:
        assert (finding["step"], finding["ranks"]) == BEGINNINGS[name]


@pytest.mark.parametrize("name", each(HEALTHY))
def test_a_healthy_job_raises_no_alarm(tmp_path, name):
    assert "Wrong" not in run(tmp_path, JOBS / "wrong_healthy.py", name)


def test_the_last_line_status_why_and_the_page_repeat_a_finding(tmp_path):
    headline = "the ranks train different models"
    output = run(tmp_path, FAULTY, "forward_bypasses_wrapper")
    assert output.count("Fix ") == 1 and headline in output.splitlines()[-1]
    assert headline in trainwire(tmp_path, "status", "run")
    assert trainwire(tmp_path, "why", "run").startswith("Wrong")
    assert [one["kind"] for one in json.loads(trainwire(tmp_path, "status", "run", "--json"))["wrong"]] == [
        "replicas-differ"
    ]
    trainwire(tmp_path, "show", "run", "--html", "page.html")
    assert headline in (tmp_path / "page.html").read_text()


def test_on_request_a_finding_ends_the_job_with_no_restart(tmp_path):
    output = run(tmp_path, "--on-wrong=fail", "--max-restarts=2", FAULTY, "forward_bypasses_wrapper", code=1)
    assert "The job is ended (--on-wrong fail)" in output
    assert len(events_of(tmp_path / "run", "attempt_started")) == 1


def test_a_job_under_exec_is_checked_too(tmp_path):
    torchrun = ["torchrun", "--standalone", "--nproc-per-node=2", FAULTY, "resume_on_rank_zero"]
    trainwire(tmp_path, "exec", "--name=run", f"--storage-path={tmp_path}", "--", *torchrun)
    assert [one["cause"] for one in events_of(tmp_path / "run", "wrong")] == ["loaded-by-some"]


def test_the_checks_change_no_weight_and_add_no_random_number_or_collective(tmp_path):
    (tmp_path / "job.py").write_text(NOISY)
    on, off = (run(tmp_path, f"--on-wrong={way}", "job.py") for way in ("warn", "ignore"))
    states = sorted(re.findall("STATE .*", on))
    assert len(states) == 2 and states == sorted(re.findall("STATE .*", off))


def test_weights_that_are_not_finite_never_replace_the_last_good_checkpoint(tmp_path):
    (tmp_path / "job.py").write_text(DIVERGING)
    output = trainwire(tmp_path, "run", "--name=run", f"--storage-path={tmp_path}", "job.py")
    assert "Wrong since step 5: the weights are no longer finite" in output
    assert events_of(tmp_path / "run", "checkpoint")[-1]["metrics"]["step"] == 4
