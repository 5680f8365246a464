"""RaySGD 1.4's PyTorch API, `ray.util.sgd`, for scripts that still use it."""

from trainwire.sgd.torch import TorchTrainer, TrainingOperator

__all__ = ["TorchTrainer", "TrainingOperator"]
