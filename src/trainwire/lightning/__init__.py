"""PyTorch Lightning inside a TorchTrainer. The names are those of `ray.train.lightning`."""

from trainwire.lightning._progress import ProgressCallback
from trainwire.lightning._trainer import (
    RayDDPStrategy,
    RayDeepSpeedStrategy,
    RayFSDPStrategy,
    RayLightningEnvironment,
    RayTrainReportCallback,
    prepare_trainer,
)

__all__ = [
    "ProgressCallback",
    "RayDDPStrategy",
    "RayDeepSpeedStrategy",
    "RayFSDPStrategy",
    "RayLightningEnvironment",
    "RayTrainReportCallback",
    "prepare_trainer",
]
