import importlib.util
import json
import os
from pathlib import Path

import pytest

import trainwire
from tests import loops
from tests.support import events_of
from trainwire import RunConfig, ScalingConfig, TrainingFailedError, get_context
from trainwire.tensorflow import TensorflowTrainer


def trainer(function, tmp_path):
    return TensorflowTrainer(
        function, scaling_config=ScalingConfig(num_workers=2), run_config=RunConfig("run", tmp_path)
    )


def test_keras_fits_reports_and_checkpoints_and_tf_config_is_in_the_log(tmp_path, monkeypatch):
    def train():
        import tensorflow as tf

        from trainwire.tensorflow.keras import ReportCheckpointCallback

        with tf.distribute.MultiWorkerMirroredStrategy().scope():
            model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=(1,))])
            model.compile(tf.keras.optimizers.SGD(0.2), "mse")
        line = tf.data.Dataset.from_tensors(([[0.0], [1.0]], [[5.0], [7.0]])).repeat()
        callback = ReportCheckpointCallback(report_metrics_on="train_batch_end", metrics={"error": "loss"})
        model.fit(line, epochs=2, steps_per_epoch=30, callbacks=[callback], verbose=0)
        return os.environ["TF_CONFIG"], os.environ["http_proxy"]

    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    result = trainer(train, tmp_path).fit()

    assert result.metrics["error"] < 0.01
    assert len(events_of(result.path, "report")) == 2 * (60 + 2)
    assert [path.name for path in Path(result.checkpoint.path).iterdir()] == ["model.keras"]
    logged = [event["TF_CONFIG"] for event in events_of(result.path, "worker_placed")]
    assert result.return_value == (logged[0], "http://127.0.0.1:9")
    assert [json.loads(config)["task"]["index"] for config in logged] == [0, 1]


@pytest.mark.slow
def test_a_failure_ends_a_peer_that_would_wait_an_hour(tmp_path):
    def train():
        import tensorflow as tf

        assert get_context().get_world_rank() == 0, "not today"
        tf.distribute.MultiWorkerMirroredStrategy()

    with pytest.raises(TrainingFailedError, match=r"^Rank 1 on \S+ raised AssertionError: not today"):
        trainer(train, tmp_path).fit()


def test_keras_3_alone_is_refused_with_what_to_install_before_anything_starts(tmp_path, monkeypatch):
    def build(tf):
        with tf.distribute.MultiWorkerMirroredStrategy().scope():
            return tf.keras.Sequential()

    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "tf_keras" else find_spec(name))
    with pytest.raises(ValueError, match="pip install tf-keras"):
        trainer(lambda: build(None).fit(epochs=1), tmp_path).fit()
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_killed_worker_restarts_from_the_last_checkpoint(tmp_path):
    def train():
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        for step in loops.steps(4):
            if (loops.rank(), loops.attempt(), step) == (1, 0, 2):
                os.kill(os.getpid(), 9)
            total = strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), axis=None)
        return float(total)

    config = RunConfig("run", tmp_path, failure_config=trainwire.FailureConfig(1))
    result = TensorflowTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit()
    assert (result.return_value, result.metrics["first"]) == (2.0, 2)
