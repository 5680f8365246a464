"""Trains a small convolutional network on Fashion-MNIST: on this machine, or on the Ray cluster in RAY_ADDRESS."""

import argparse
from pathlib import Path
from typing import Any

import fashion_data

import trainwire
from trainwire.tensorflow import TensorflowTrainer, prepare_dataset_shard


def train(data: dict[str, Any]) -> float:
    import tensorflow as tf

    from trainwire.tensorflow.keras import ReportCheckpointCallback

    context, layers = trainwire.get_context(), tf.keras.layers
    rank, workers = context.get_world_rank(), context.get_world_size()
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = tf.keras.Sequential(
            [
                layers.Reshape((28, 28, 1), input_shape=(28, 28)),
                layers.Rescaling(1 / 255),
                layers.Conv2D(16, 3, activation="relu"),
                layers.MaxPooling2D(),
                layers.Flatten(),
                layers.Dense(64, activation="relu"),
                layers.Dense(10),
            ]
        )
        model.compile("adam", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])

    share = (data["train_images"][rank::workers], data["train_labels"][rank::workers])
    # Keras splits each batch by the number of workers, so this makes 64 images a step for each.
    batches = tf.data.Dataset.from_tensor_slices(share).shuffle(10_000).repeat().batch(64 * workers)
    callbacks = [ReportCheckpointCallback()]
    model.fit(
        prepare_dataset_shard(batches), epochs=3, steps_per_epoch=70, callbacks=callbacks, verbose=2 * (rank == 0)
    )
    guesses = model(data["test_images"]).numpy().argmax(axis=1)
    return float((guesses == data["test_labels"]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--data", type=Path, help="a folder with the four IDX files (default: Debian's, or a download)")
    arguments = parser.parse_args()
    scaling = trainwire.ScalingConfig(num_workers=arguments.workers, placement_strategy="SPREAD")
    result = TensorflowTrainer(train, train_loop_config=fashion_data.load(arguments.data), scaling_config=scaling).fit()
    print(f"checkpoint={result.checkpoint.path} accuracy={result.return_value:.4f}")


if __name__ == "__main__":
    main()
