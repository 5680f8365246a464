"""The trainer, and PyTorch's part in a run as the driver sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trainwire._config import RunConfig, ScalingConfig, check_choice, check_seconds, check_type, own_config
from trainwire._config.validation import ValidationConfig
from trainwire._storage.checkpoint import Checkpoint
from trainwire._supervisor.datasets import DataConfig
from trainwire._trainers.trainer import Trainer
from trainwire._worker.specs import Framework
from trainwire.torch._framework import Torch


@dataclass
class TorchConfig:
    """How the process group is made.

    `backend` defaults to NCCL on GPUs and Gloo otherwise; "cpu:gloo,cuda:nccl" gives both. `timeout_s` bounds
    each collective. Both values of `init_method` lead to the same store.
    """

    backend: str | None = None
    init_method: str = "env"
    timeout_s: int = 1800

    def __post_init__(self) -> None:
        check_type("TorchConfig(backend)", self.backend, str)
        for part in self.backend.lower().split(",") if self.backend else ():
            check_choice("TorchConfig(backend={!r})", part.rpartition(":")[2], ("gloo", "nccl"))
        check_choice("TorchConfig(init_method={!r})", self.init_method, ("env", "tcp"))
        check_seconds("TorchConfig(timeout_s={!r})", self.timeout_s)


class TorchTrainer(Trainer):
    """Runs a function on each of several workers, which are joined in a `torch.distributed` process group.

    Args:
        train_loop_per_worker: The training function. It takes no argument, or one: `train_loop_config`. It may be a
            closure, or live in a script or a notebook.
        train_loop_config: What the function is passed.
        torch_config: How the process group is made.
        scaling_config: How many workers there are, and where.
        run_config: The run's name, storage, restarts and hosts.
        datasets: Datasets by name, which each worker reads with `get_dataset_shard`.
        dataset_config: Which of those are split among the workers.
        metadata: Plain JSON that workers read with `get_context().get_metadata()`.
        resume_from_checkpoint: What `get_checkpoint()` returns until the run has a checkpoint of its own.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        torch_config: TorchConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
        validation_config: ValidationConfig | None = None,
        metadata: dict[str, Any] | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
    ) -> None:
        self._config = own_config("torch_config", torch_config, TorchConfig)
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
        if (self._config.backend or "").lower() == "nccl" and not self.scaling_config.use_gpu:
            raise ValueError("TorchConfig(backend='nccl') needs ScalingConfig(use_gpu=True).")

    def _framework(self) -> Framework:
        return Torch(self._config.backend, self._config.timeout_s)

    def _configs(self) -> dict[str, Any]:
        return {"torch_config": self._config}

    @classmethod
    def _config_classes(cls) -> dict[str, type]:
        return {"torch_config": TorchConfig}
