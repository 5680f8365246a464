import os
import sys
import time
from pathlib import Path

import psutil
import pytest

import trainwire
from tests.loops import rank, read, save
from tests.support import events_of, eventually
from trainwire import CheckpointConfig, Result, RunConfig, ScalingConfig, ValidationConfig, ValidationTaskConfig
from trainwire._supervisor.trainer import Trainer


def fit(folder, train, validate, keep=None, **defaults):
    return Trainer(
        train,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig("run", folder, checkpoint_config=CheckpointConfig(keep, "score")),
        validation_config=validate and ValidationConfig(validate, ValidationTaskConfig(defaults)),
    ).fit()


def test_training_goes_on_during_validations_whose_scores_decide_what_is_kept(tmp_path):
    def train():
        for step, (quality, task) in enumerate([(1, True), (5, ValidationTaskConfig({"bonus": 2})), (3, True)]):
            save(quality, {"step": step}, validation=task) if rank() == 0 else trainwire.report({})
        waiting = trainwire.get_all_reported_checkpoints(trainwire.CheckpointConsistencyMode.COMMITTED)
        trainwire.collective.barrier()
        (tmp_path / "trained").touch()
        return [[one.status.name for one in listed] for listed in (waiting, trainwire.get_all_reported_checkpoints())]

    def validate(checkpoint, factor, bonus):
        eventually((tmp_path / "trained").exists)
        print("scoring", read(checkpoint))
        return {"score": factor * int(read(checkpoint)) + bonus}

    result = fit(tmp_path, train, validate, keep=1, factor=10, bonus=0)
    assert result.return_value == [["PENDING_VALIDATION"] * 3, ["VALIDATED"] * 2]
    assert [metrics for _, metrics in result.best_checkpoints] == [{"step": 1, "score": 52}]
    assert result.metrics == Result.from_path(result.path).metrics == {"step": 2, "score": 30}
    assert sorted(path.name[-1] for path in Path(result.path).glob("checkpoint_*")) == ["1", "2"]
    assert [event["text"] for event in events_of(result.path, "output")] == ["scoring 1", "scoring 5", "scoring 3"]
    assert not [event for event in events_of(result.path, "notice") if "warning" in event["text"]]


def test_a_validation_that_fails_or_overruns_costs_only_its_score(tmp_path, capfd):
    def train():
        save("raises", validation=True)
        save("sleeps", validation=ValidationTaskConfig(timeout_s=0.5))
        save("works", validation=True)

    def validate(checkpoint):
        time.sleep(600 if read(checkpoint) == "sleeps" else 0)
        return {"score": {"works": 1}[read(checkpoint)]}

    result = fit(tmp_path, train, validate)
    statuses = [event["status"] for event in events_of(result.path, "checkpoint_validated")]
    assert statuses == ["VALIDATION_FAILED", "VALIDATION_TIMEOUT", "VALIDATED"]
    assert (result.metrics, len(result.best_checkpoints)) == ({"score": 1}, 3)
    assert "KeyError: 'raises'" in "".join(capfd.readouterr())


def test_a_failed_run_ends_its_validation_and_the_resumed_run_makes_up_for_it(tmp_path):
    def train():
        save(7, validation=ValidationTaskConfig({"bonus": 1}))
        eventually((tmp_path / "pid").exists)
        sys.exit(3)

    def never_ends(checkpoint, bonus):
        (tmp_path / "pid").symlink_to(f"/proc/{os.getpid()}")
        time.sleep(600)

    with pytest.raises(trainwire.WorkerGroupError):
        fit(tmp_path, train, never_ends)
    assert not psutil.pid_exists(int((tmp_path / "pid").readlink().name))
    result = fit(tmp_path, lambda: None, lambda checkpoint, bonus: {"score": int(read(checkpoint)) + bonus})
    assert result.metrics == {"score": 8}


def test_a_report_cannot_ask_for_a_validation_that_the_trainer_lacks(tmp_path):
    with pytest.raises(trainwire.ControllerError, match="needs a trainer that has a validation_config"):
        fit(tmp_path, lambda: save(1, validation=True), None)
