"""LightGBM training. Importing this imports LightGBM."""

from trainwire.lightgbm._callback import LightGBMCheckpoint, RayTrainReportCallback
from trainwire.lightgbm._framework import get_network_params
from trainwire.lightgbm._pandas import normalize_pandas_for_lightgbm
from trainwire.lightgbm._trainer import LightGBMConfig, LightGBMTrainer

__all__ = [
    "LightGBMCheckpoint",
    "LightGBMConfig",
    "LightGBMTrainer",
    "RayTrainReportCallback",
    "get_network_params",
    "normalize_pandas_for_lightgbm",
]
