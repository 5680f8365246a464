"""Callbacks that pass rank 0's metrics on, for `RunConfig(callbacks=[...])`."""

from trainwire.callbacks._mlflow import MLflowCallback
from trainwire.callbacks._tensorboard import TensorBoardCallback

__all__ = ["MLflowCallback", "TensorBoardCallback"]
