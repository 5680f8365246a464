"""The XGBoost trainer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainwire._config import check_choice, own_config
from trainwire._trainers.trainer import Trainer, TrainerArguments
from trainwire._worker.specs import Framework
from trainwire.xgboost._framework import XGBoost

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass
class XGBoostConfig:
    """How XGBoost's workers talk. The only communicator is "rabit"."""

    xgboost_communicator: str = "rabit"

    def __post_init__(self) -> None:
        check_choice("XGBoostConfig(xgboost_communicator={!r})", self.xgboost_communicator, ("rabit",))


class XGBoostTrainer(Trainer):
    """Runs a function on each of several workers, in which `xgboost.train` fits one model to all workers' rows.

    The function takes no argument, or one: `train_loop_config`. The other arguments are those of `TorchTrainer`.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        xgboost_config: XGBoostConfig | None = None,
        **arguments: Unpack[TrainerArguments],
    ) -> None:
        own_config("xgboost_config", xgboost_config, XGBoostConfig)
        super().__init__(train_loop_per_worker, **arguments)

    def _framework(self) -> Framework:
        return XGBoost()
