"""RaySGD's API on hosts of unequal size, whose names lead to link-local addresses."""

import pytest


@pytest.fixture(scope="module")
def seen(cluster):
    return cluster.run("sgd_line")


def test_an_operator_fits_a_line_across_hosts(seen):
    assert sorted(host for host, _ in seen["processes"]) == ["node1", "node1", "node2"]
    losses = [stats["train_loss"] for stats in seen["train"]]
    assert losses[-1] < losses[0] / 100
    assert seen["fitted"] == [seen["model"][1]] * 3
    assert seen["model"] == [True, pytest.approx([2, 5], abs=0.2)]


def test_the_statistics_have_raysgds_keys(seen):
    for epoch, stats in enumerate(seen["train"], 1):
        assert set(stats) == {"num_samples", "epoch", "batch_count", "train_loss", "last_train_loss"}
        assert (stats["num_samples"], stats["epoch"], stats["batch_count"]) == (120, epoch, 5)
    means = {"val_loss", "val_accuracy"}
    assert set(seen["validate"]) == {"num_samples", "batch_count", "profile", *means, *(f"last_{key}" for key in means)}
    assert set(seen["validate"]["profile"]) == {"mean_validation_s", "mean_eval_fwd_s"}


def test_num_steps_runs_on_into_the_next_epoch(seen):
    assert [(stats["batch_count"], stats["num_samples"], stats["epoch"]) for stats in seen["steps"]] == [(7, 56, 8)] * 3


def test_the_hook_runs_before_the_process_group_is_made(seen):
    assert seen["hook"] == ["False"] * 3


def test_a_saved_state_comes_back(seen):
    keys = ["epoch", "models", "operator", "optimizers", "schedulers"]
    assert seen["loaded"] == [keys, 2, {"batches": 10}, seen["saved"]]


def test_the_workers_live_between_calls_and_through_a_refused_state(seen):
    assert "The state holds 0 models, and the operator registered 1." in seen["refusal"]
    assert seen["later_processes"] == seen["processes"]


def test_an_epoch_in_which_a_worker_dies_is_repeated_exactly(seen):
    assert not any(process in seen["processes"] for process in seen["new_processes"])
    assert seen["after_a_death"] == pytest.approx(seen["train"][2])
