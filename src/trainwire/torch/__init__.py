"""PyTorch training. Importing this does not import torch: only workers need it."""

from trainwire.torch._loop import (
    TorchCheckpoint,
    enable_reproducibility,
    get_device,
    get_devices,
    prepare_data_loader,
    prepare_model,
)
from trainwire.torch._progress.loops import Progress
from trainwire.torch._trainer import TorchConfig, TorchTrainer

__all__ = [
    "Progress",
    "TorchCheckpoint",
    "TorchConfig",
    "TorchTrainer",
    "enable_reproducibility",
    "get_device",
    "get_devices",
    "prepare_data_loader",
    "prepare_model",
]
