"""TensorFlow training. Importing this does not import TensorFlow: only workers need it.

The Keras callback is in `trainwire.tensorflow.keras`.
"""

from trainwire.tensorflow._checkpoint import TensorflowCheckpoint
from trainwire.tensorflow._trainer import TensorflowConfig, TensorflowTrainer, prepare_dataset_shard

__all__ = ["TensorflowCheckpoint", "TensorflowConfig", "TensorflowTrainer", "prepare_dataset_shard"]
