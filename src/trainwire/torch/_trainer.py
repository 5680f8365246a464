"""The trainer, and PyTorch's part in a run as the driver sees it."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from trainwire._config import RunConfig, ScalingConfig, check_choice, check_type
from trainwire._control.trainer import Trainer
from trainwire._net.report import Backend
from trainwire._worker.specs import WorkerSpec

_PEER_ERRORS = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Read error|Connection was likely closed"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
)


@dataclass
class TorchConfig:
    """How the process group is made.

    `backend` defaults to NCCL on GPUs and Gloo otherwise; "cpu:gloo,cuda:nccl" gives both. `timeout_s` bounds
    the start and each collective. Both values of `init_method` lead to the same store.
    """

    backend: str | None = None
    init_method: str = "env"
    timeout_s: int = 1800

    def __post_init__(self) -> None:
        check_type("TorchConfig(backend)", self.backend, str)
        for part in self.backend.lower().split(",") if self.backend else ():
            check_choice("TorchConfig(backend={!r})", part.rpartition(":")[2], ("gloo", "nccl"))
        check_choice("TorchConfig(init_method={!r})", self.init_method, ("env", "tcp"))
        if not isinstance(self.timeout_s, numbers.Real) or not self.timeout_s > 0:
            raise ValueError(f"TorchConfig(timeout_s={self.timeout_s!r}): it must be a positive number of seconds.")


class TorchTrainer(Trainer):
    """Runs a function on each of several workers, which are joined in a `torch.distributed` process group.

    The function takes no argument, or one: `train_loop_config`.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        torch_config: TorchConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        check_type("torch_config", torch_config, TorchConfig)
        config = replace(torch_config or TorchConfig())
        super().__init__(train_loop_per_worker, train_loop_config, scaling_config, run_config, _Torch(config))
        if (config.backend or "").lower() == "nccl" and not self.scaling_config.use_gpu:
            raise ValueError("TorchConfig(backend='nccl') needs ScalingConfig(use_gpu=True).")


@dataclass(frozen=True)
class _Torch:
    config: TorchConfig
    preload = "trainwire.torch._preload"

    @property
    def start_timeout_s(self) -> float:
        # A short timeout is meant for collectives, and must not cut a slow import short.
        return max(self.config.timeout_s, TorchConfig.timeout_s)

    def backend(self, use_gpu: bool, shares_gpu: bool) -> Backend:
        if self.config.backend:
            return "nccl" if "nccl" in self.config.backend.lower() else "gloo"
        return "nccl" if use_gpu and not shares_gpu else "gloo"

    def connect(self, spec: WorkerSpec, store_fd: int | None) -> None:
        from trainwire.torch._process_group import join

        join(
            spec, store_fd, self.config.backend or self.backend(bool(spec.gpus), spec.shares_gpu), self.config.timeout_s
        )

    def disconnect(self) -> None:
        from trainwire.torch._process_group import leave

        leave()

    def blames_peer(self, error: BaseException) -> bool:
        return isinstance(error, RuntimeError) and _PEER_ERRORS.search(str(error)) is not None
