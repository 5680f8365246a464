"""The LightGBM trainer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainwire._config import own_config
from trainwire._trainers.trainer import Trainer, TrainerArguments
from trainwire._worker.specs import Framework
from trainwire.lightgbm._framework import LightGBM

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass
class LightGBMConfig:
    """Has no settings, like Ray Train's."""


class LightGBMTrainer(Trainer):
    """Runs a function on each of several workers, which train one model if it passes `get_network_params()` on.

    The function takes no argument, or one: `train_loop_config`. The other arguments are those of `TorchTrainer`.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        lightgbm_config: LightGBMConfig | None = None,
        **arguments: Unpack[TrainerArguments],
    ) -> None:
        own_config("lightgbm_config", lightgbm_config, LightGBMConfig)
        super().__init__(train_loop_per_worker, **arguments)

    def _framework(self) -> Framework:
        return LightGBM()
