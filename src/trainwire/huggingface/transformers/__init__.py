"""Transformers' Trainer inside a TorchTrainer. The names are those of `ray.train.huggingface.transformers`."""

from trainwire.huggingface.transformers._progress import ProgressCallback
from trainwire.huggingface.transformers._trainer import RayTrainReportCallback, prepare_trainer

__all__ = ["ProgressCallback", "RayTrainReportCallback", "prepare_trainer"]
