"""The JAX trainer."""

from __future__ import annotations

from trainwire._trainers.trainer import Trainer
from trainwire._worker.specs import Framework
from trainwire.jax._framework import Jax


class JaxTrainer(Trainer):
    """Runs a function on each of several workers, after `jax.distributed.initialize`.

    The function takes no argument, or one: `train_loop_config`.
    """

    def _framework(self) -> Framework:
        return Jax()
