"""Callbacks that pass rank 0's metrics on, for `RunConfig(callbacks=[...])`."""

from trainwire.callbacks._tracker import MLflowCallback, TensorBoardCallback, WandbCallback

__all__ = ["MLflowCallback", "TensorBoardCallback", "WandbCallback"]
