"""Callbacks that pass rank 0's metrics on, for `RunConfig(callbacks=[...])`."""

from trainwire.callbacks._mlflow import MLflowCallback
from trainwire.callbacks._tensorboard import TensorBoardCallback
from trainwire.callbacks._wandb import WandbCallback

__all__ = ["MLflowCallback", "TensorBoardCallback", "WandbCallback"]
