"""The TensorFlow trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trainwire._config import RunConfig, ScalingConfig, own_config
from trainwire._config.validation import ValidationConfig
from trainwire._storage.checkpoint import Checkpoint
from trainwire._supervisor.datasets import DataConfig
from trainwire._trainers.trainer import Trainer
from trainwire._worker.specs import Framework
from trainwire.tensorflow._framework import Tensorflow
from trainwire.tensorflow._keras_version import check_keras, keras_use


@dataclass
class TensorflowConfig:
    """Has no settings, like Ray Train's."""


class TensorflowTrainer(Trainer):
    """Runs a function on each of several workers, with TF_CONFIG set for `MultiWorkerMirroredStrategy`.

    The function takes no argument, or one: `train_loop_config`.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        tensorflow_config: TensorflowConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
        validation_config: ValidationConfig | None = None,
        metadata: dict[str, Any] | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
    ) -> None:
        own_config("tensorflow_config", tensorflow_config, TensorflowConfig)
        super().__init__(
            train_loop_per_worker,
            train_loop_config=train_loop_config,
            scaling_config=scaling_config,
            run_config=run_config,
            datasets=datasets,
            dataset_config=dataset_config,
            validation_config=validation_config,
            metadata=metadata,
            resume_from_checkpoint=resume_from_checkpoint,
        )

    def _framework(self) -> Framework:
        use = keras_use(self.train_loop_per_worker) if self.scaling_config.max_workers > 1 else None
        check_keras(use)
        return Tensorflow(keras_use=use)
