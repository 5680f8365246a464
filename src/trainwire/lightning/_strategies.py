"""Makes Lightning take its ranks, device and process group from the trainer that started it."""

from __future__ import annotations

from typing import Any

import torch

from trainwire import get_context
from trainwire.lightning._library import LightningEnvironment, pl
from trainwire.lightning._sigterm import LeavesSigterm
from trainwire.torch import get_device


class RayLightningEnvironment(LightningEnvironment):
    """Pass it in `plugins`. Lightning's own arithmetic would assume hosts of equal size."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return get_context().get_world_size()

    def global_rank(self) -> int:
        return get_context().get_world_rank()

    def local_rank(self) -> int:
        return get_context().get_local_rank()

    def node_rank(self) -> int:
        return get_context().get_node_rank()

    def set_world_size(self, size: int) -> None:
        """The run decides it."""

    def set_global_rank(self, rank: int) -> None:
        """The run decides it."""

    def teardown(self) -> None:
        """Leaves WORLD_SIZE set, for whatever the training function does next."""


class _PlacedByTheRun(LeavesSigterm):
    @property
    def root_device(self) -> torch.device:
        return get_device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        context = get_context()
        return {"num_replicas": context.get_world_size(), "rank": context.get_world_rank()}


class RayDDPStrategy(_PlacedByTheRun, pl.strategies.DDPStrategy):
    """Lightning's DDPStrategy. The process group exists already: set its backend and timeout in TorchConfig."""


class RayFSDPStrategy(_PlacedByTheRun, pl.strategies.FSDPStrategy):
    """Lightning's FSDPStrategy, on the worker's own device."""


class RayDeepSpeedStrategy(_PlacedByTheRun, pl.strategies.DeepSpeedStrategy):
    """Lightning's DeepSpeedStrategy, on the worker's own device."""


def prepare_trainer(trainer: pl.Trainer) -> pl.Trainer:
    """Checks that the trainer will use the run's ranks and devices, and returns it."""
    strategy = trainer.strategy
    if not isinstance(strategy, RayDDPStrategy | RayFSDPStrategy | RayDeepSpeedStrategy):
        raise RuntimeError(
            f"prepare_trainer: the Trainer's strategy is {type(strategy).__name__}. Pass strategy=RayDDPStrategy(), "
            "RayFSDPStrategy() or RayDeepSpeedStrategy(), from trainwire.lightning."
        )
    if not isinstance(strategy.cluster_environment, RayLightningEnvironment):
        raise RuntimeError(
            f"prepare_trainer: the Trainer's cluster environment is {type(strategy.cluster_environment).__name__}. "
            "Pass plugins=[RayLightningEnvironment()], from trainwire.lightning."
        )
    return trainer
