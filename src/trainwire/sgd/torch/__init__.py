"""`ray.util.sgd.torch`. Importing this does not import torch."""

from trainwire.sgd.torch._operator import TrainingOperator
from trainwire.sgd.torch._trainer import TorchTrainer

__all__ = ["TorchTrainer", "TrainingOperator"]
