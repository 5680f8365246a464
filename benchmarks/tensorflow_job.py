"""tensorflow_job.py [trainwire]: times the same network under MultiWorkerMirroredStrategy."""

import sys
import tempfile
import time

STEPS = 200


def train() -> None:
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        weights = [tf.Variable(0.02 * tf.random.normal(shape)) for shape in ((784, 512), (512, 512), (512, 10))]

    def replica() -> tf.Tensor:
        with tf.GradientTape() as tape:
            hidden = tf.nn.relu(tf.nn.relu(tf.random.normal((64, 784)) @ weights[0]) @ weights[1])
            loss = tf.reduce_mean(tf.square(hidden @ weights[2]))
        return tf.distribute.get_replica_context().all_reduce("MEAN", tape.gradient(loss, weights))

    @tf.function
    def step() -> None:
        for weight, gradient in zip(weights, strategy.run(replica), strict=True):
            weight.assign_sub(0.01 * gradient)

    step()
    started = time.time()
    for _ in range(STEPS):
        step()
    print("RATE", STEPS / (time.time() - started), flush=True)


if len(sys.argv) == 1:
    train()
else:
    import trainwire

    with tempfile.TemporaryDirectory() as storage:
        scaling = trainwire.ScalingConfig(num_workers=2, placement_strategy="SPREAD")
        run = trainwire.RunConfig(storage_path=storage)
        trainwire.tensorflow.TensorflowTrainer(train, scaling_config=scaling, run_config=run).fit()
