"""TensorFlow training. Importing this does not import TensorFlow: only workers need it.

The Keras callback is in `trainwire.tensorflow.keras`.
"""

from trainwire.tensorflow._trainer import (
    TensorflowCheckpoint,
    TensorflowConfig,
    TensorflowTrainer,
    prepare_dataset_shard,
)

__all__ = ["TensorflowCheckpoint", "TensorflowConfig", "TensorflowTrainer", "prepare_dataset_shard"]
