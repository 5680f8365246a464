"""The JAX trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from trainwire._config import RunConfig, ScalingConfig
from trainwire._control.trainer import Trainer
from trainwire._worker.specs import Framework
from trainwire.jax._framework import Jax


class JaxTrainer(Trainer):
    """Runs a function on each of several workers, after `jax.distributed.initialize`.

    The function takes no argument, or one: `train_loop_config`.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        super().__init__(train_loop_per_worker, train_loop_config, scaling_config, run_config)

    def _framework(self) -> Framework:
        return Jax()
