"""A straight line to fit, and creator functions for it. Importing this imports torch."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

__all__ = ["LinearDataset", "data_creator", "model_creator", "optimizer_creator", "scheduler_creator"]


class LinearDataset(TensorDataset):
    """`size` points of y = a x + b, evenly spaced from x = 0 up to 10. Each is a pair of one-element tensors."""

    def __init__(self, a: float, b: float, size: int = 1000) -> None:
        self.x = torch.linspace(0, 10, size + 1)[:-1]
        self.y = a * self.x + b
        super().__init__(self.x.unsqueeze(1), self.y.unsqueeze(1))


def data_creator(config: dict[str, Any]) -> tuple[DataLoader[Any], ...]:
    """A training and a validation loader for y = 2 x + 5."""
    sizes = config.get("data_size", 1000), config.get("val_size", 400)
    return tuple(DataLoader(LinearDataset(2, 5, size), config.get("batch_size", 32)) for size in sizes)


def model_creator(config: dict[str, Any]) -> torch.nn.Module:
    """A linear model with one input."""
    return torch.nn.Linear(in_features=1, out_features=config.get("hidden_size", 1))


def optimizer_creator(model: torch.nn.Module, config: dict[str, Any]) -> torch.optim.Optimizer:
    """Plain SGD, at the config's `lr`."""
    return torch.optim.SGD(model.parameters(), config.get("lr", 0.01))


def scheduler_creator(optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> torch.optim.lr_scheduler.StepLR:
    """Takes a tenth off the learning rate after every five steps."""
    return torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.9)
