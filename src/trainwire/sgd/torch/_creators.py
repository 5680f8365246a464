"""An operator's `setup`, made of the creator functions of earlier RaySGD scripts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainwire import get_context


@dataclass(frozen=True)
class Creators:
    model: Callable[..., Any]
    optimizer: Callable[..., Any]
    data: Callable[..., Any] | None
    loss: Callable[..., Any] | None
    scheduler: Callable[..., Any] | None
    takes_turns: bool

    def __post_init__(self) -> None:
        if not (callable(self.model) and callable(self.optimizer)):
            raise ValueError("from_creators: model_creator and optimizer_creator must be functions.")

    def set_up(self, operator: Any, config: dict[str, Any]) -> None:
        import torch

        loaders = self._loaders(self.data, config) if self.data else []
        operator.register_data(**dict(zip(("train_loader", "validation_loader"), loaders, strict=False)))
        models = self.model(config)
        optimizers = self.optimizer(models, config)
        schedulers = self.scheduler(optimizers, config) if self.scheduler else None
        if self.loss:
            is_torchs_own = isinstance(self.loss, type) and issubclass(self.loss, torch.nn.modules.loss._Loss)
            operator.criterion = self.loss() if is_torchs_own else self.loss(config)
        criterion = getattr(operator, "criterion", None)
        models, *_ = operator.register(models=models, optimizers=optimizers, criterion=criterion, schedulers=schedulers)
        for name, items in {"model": models, "optimizer": optimizers, "scheduler": schedulers}.items():
            setattr(operator, f"{name}s", items)
            setattr(operator, name, next(iter(items), None) if isinstance(items, list | tuple) else items)

    def _loaders(self, create: Callable[..., Any], config: dict[str, Any]) -> list[Any]:
        import torch.distributed as dist

        # One worker of each host goes first, so that only it downloads the data.
        goes_first = not self.takes_turns or get_context().get_local_rank() == 0
        made = create(config) if goes_first else None
        if self.takes_turns:
            dist.barrier()
        if not goes_first:
            made = create(config)
        loaders = list(made) if isinstance(made, list | tuple) else [made]
        if made is None or len(loaders) not in (1, 2):
            raise ValueError("data_creator must return a training loader, or that and a validation loader.")
        return loaders
