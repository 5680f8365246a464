"""LightGBM training. Importing this imports LightGBM."""

from trainwire.lightgbm._trainer import (
    LightGBMCheckpoint,
    LightGBMConfig,
    LightGBMTrainer,
    RayTrainReportCallback,
    get_network_params,
    normalize_pandas_for_lightgbm,
)

__all__ = [
    "LightGBMCheckpoint",
    "LightGBMConfig",
    "LightGBMTrainer",
    "RayTrainReportCallback",
    "get_network_params",
    "normalize_pandas_for_lightgbm",
]
