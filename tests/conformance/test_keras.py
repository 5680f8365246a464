import functools

import pytest

import trainwire
from tests.conftest import fitter
from trainwire.tensorflow import TensorflowCheckpoint, TensorflowTrainer
from trainwire.tensorflow._keras_version import keras_use, keras_use_in_script


def test_keras_3_is_noticed_when_the_function_imports_it_itself():
    def train(epochs):
        import keras
        import tensorflow as tf

        with tf.distribute.MultiWorkerMirroredStrategy().scope():
            keras.Sequential().fit(epochs=epochs)

    assert keras_use(train) == keras_use(functools.partial(train, 1)) == "keras"


@pytest.mark.parametrize(
    ("lines", "is_keras_fit"),
    [
        ("scaler.fit(x); for_each_epoch(model)", False),
        ("model.compile('sgd'); model.fit(x)", True),
        ("made_elsewhere().fit(x, epochs=3)", True),
    ],
)
def test_a_custom_loop_beside_a_scalers_fit_is_neither_refused_nor_given_another_keras(lines, is_keras_fit):
    source = f"def train():\n import tensorflow as tf; tf.keras, tf.distribute.MultiWorkerMirroredStrategy(); {lines}"
    exec(source, defined := {})
    assert keras_use_in_script(source) == keras_use(defined["train"]) == ("tf.keras" if is_keras_fit else None)


def test_a_variable_that_has_no_value_yet_is_passed_over():
    def train():
        return later

    assert keras_use(train) is None
    later = 1


def test_a_subclass_of_the_callback_keeps_its_hooks_and_every_rank_gets_the_checkpoint(tmp_path):
    def train():
        import tensorflow as tf

        from trainwire.air.integrations.keras import ReportCheckpointCallback

        assert ReportCheckpointCallback is trainwire.train.tensorflow.keras.ReportCheckpointCallback

        class Counting(ReportCheckpointCallback):
            batches = 0

            def on_train_batch_end(self, batch, logs=None):
                self.batches += 1
                super().on_train_batch_end(batch, logs)

            def on_epoch_end(self, epoch, logs=None):
                super().on_epoch_end(epoch, logs={"batches": self.batches})

        model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=(1,))])
        model.compile("sgd", "mse")
        model.fit(tf.data.Dataset.from_tensors(([[0.0]], [[5.0]])).repeat(3), callbacks=[Counting()], verbose=0)
        assert not ReportCheckpointCallback()._implements_train_batch_hooks(), "it would slow each step"
        with trainwire.get_checkpoint().as_directory() as folder:
            again = TensorflowCheckpoint.from_model(TensorflowCheckpoint(folder).get_model()).get_model()
        if trainwire.get_context().get_world_rank() == 0:  # with no strategy, each rank has a model of its own
            assert again.get_weights()[0] == model.get_weights()[0]

    assert fitter(TensorflowTrainer, tmp_path)(train).metrics == {"batches": 3}
