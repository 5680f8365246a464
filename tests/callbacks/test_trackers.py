"""Each tracker's record, read back with its own library."""

import math
import os
import sys
import threading
import types

import pytest

from tests.support import eventually
from trainwire import ControllerError, FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, report
from trainwire._supervisor.callbacks import TrainRunContext
from trainwire.callbacks import MLflowCallback, TensorBoardCallback, _tracker


@pytest.fixture
def mlflow_store(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return (tmp_path / "mlruns").as_uri()


def three_reports():
    for step, loss in enumerate([1.0, 0.5, math.nan]):
        report({"val": {"loss@1": loss + int(os.environ["RANK"])}, "step": 10 * step, "stage": "text"})
    if os.environ["TORCHELASTIC_RESTART_COUNT"] < os.environ["TORCHELASTIC_MAX_RESTARTS"]:
        raise RuntimeError("once")


def test_tensorboards_steps_go_on_through_a_restart_and_a_second_run(plain_fit, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", types.ModuleType("notf"))  # saves importing TensorFlow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    callback = TensorBoardCallback()
    plain_fit(three_reports, 1, run={"callbacks": [callback], "failure_config": FailureConfig(1)})
    plain_fit(
        three_reports, 2, run={"callbacks": [callback, TensorBoardCallback(tmp_path / "all", step_metric="step")]}
    )

    board = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert board.Tags()["scalars"] == ["val/loss@1", "step"]
    points = sorted((point.step, str(point.value)) for point in board.Scalars("val/loss@1"))
    assert points == list(enumerate(["1.0", "0.5", "nan"] * 3, 1))
    by_metric = EventAccumulator(str(tmp_path / "all" / "run")).Reload()
    assert [point.step for point in by_metric.Scalars("val/loss@1")] == [0, 10, 20]


def test_mlflow_gets_the_config_the_metrics_and_how_each_run_ended(plain_fit, mlflow_store):
    from mlflow import MlflowClient

    run = {"callbacks": [MLflowCallback(mlflow_store, "trial", tags={"team": "vision"}, step_metric="step")]}
    plain_fit(lambda config: three_reports(), config={"optimizer": {"lr": 0.1}, "../odd?": "x" * 9000}, run=run)
    with pytest.raises(TrainingFailedError):
        plain_fit(lambda: 1 / 0, 1, run=run)

    client = MlflowClient(mlflow_store)
    failed, finished = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    assert (failed.info.status, finished.info.status, finished.info.run_name) == ("FAILED", "FINISHED", "run")
    assert finished.data.params == {"optimizer/lr": "0.1", "_/odd_": "x" * 6000}
    assert finished.data.tags["team"] == "vision"
    history = client.get_metric_history(finished.info.run_id, "val/loss_1")
    assert [(point.step, str(point.value)) for point in history] == [(0, "1.0"), (10, "0.5"), (20, "nan")]


def test_mlflow_is_not_told_the_key_in_a_storage_uri_or_the_tokens_in_the_config(mlflow_store, tmp_path):
    from mlflow import MlflowClient

    config = RunConfig("run", "s3://me:hunter2@bucket/runs?endpoint_override=s3.test")
    given = {"hub": {"hf_token": "hunter2"}, "data": ["postgres://me:hunter2@db.test/rows"], "max_tokens": 5}
    context = TrainRunContext("id", config, ScalingConfig(), train_loop_config=given, local_path=str(tmp_path))
    callback = MLflowCallback(mlflow_store, step_metric="step")
    callback.before_run(context)
    callback.after_run(context, None)
    (run,) = MlflowClient(mlflow_store).search_runs(["0"])
    assert run.data.tags["trainwire.path"] == "s3://bucket/runs/run"
    hidden = {"hub/hf_token": "(hidden)", "data": "postgres://(hidden)@db.test/rows", "max_tokens": "5"}
    assert run.data.params == hidden


def test_a_tracker_that_cannot_be_opened_stops_the_run_before_it_trains(plain_fit, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ControllerError, match=r"TensorBoardCallback\.before_run .*NotADirectory"):
        plain_fit((tmp_path / "trained").touch, run={"callbacks": [TensorBoardCallback(tmp_path / "file")]})
    assert not (tmp_path / "trained").exists()


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
def test_a_tracker_that_breaks_later_costs_only_its_own_values(plain_fit, mlflow_store, monkeypatch, capsys, fault):
    from mlflow import MlflowClient

    over = threading.Event()

    def log_batch(self, run_id, metrics=(), **_):
        if metrics:
            over.wait(60 * (fault == "hangs"))
            raise ConnectionError("the server has gone")

    def train():
        three_reports()
        return "done"

    class Impatient(MLflowCallback):
        def after_run(self, run_context, error):
            monkeypatch.setattr(_tracker, "PATIENCE_S", 0.1)
            super().after_run(run_context, error)

    monkeypatch.setattr(MlflowClient, "log_batch", log_batch)
    assert plain_fit(train, 1, run={"callbacks": [Impatient(mlflow_store)]}).return_value == "done"
    assert "MLflow lacks 6 of 6 values" in capsys.readouterr().err
    over.set()
    eventually(lambda: all(thread.name != "trainwire MLflow" for thread in threading.enumerate()))
