"""PyTorch's part in a run, as the driver holds it."""

from __future__ import annotations

import os
from dataclasses import dataclass

from trainwire._boot._trainwire_ddp.settings import FAST_VARIABLE
from trainwire._boot._trainwire_hooks import pin_frameworks
from trainwire._boot._trainwire_torch import PEER_ERRORS, count_collectives
from trainwire._net.report import Backend
from trainwire._worker.specs import START_TIMEOUT_S, Framework, WorkerSpec
from trainwire.torch._store_process import start_store

PRELOAD = "trainwire.torch._preload"
PRELOAD_WITHOUT_DYNAMO = f"{PRELOAD}:preload_without_dynamo"


@dataclass(frozen=True)
class Torch(Framework):
    group_backend: str | None = None
    timeout_s: float = START_TIMEOUT_S
    preload: str = PRELOAD
    has_store = True
    can_be_checked = True

    def needed_module(self) -> str:
        return "torch"

    def backend(self, use_gpu: bool, shares_gpu: bool) -> Backend:
        if self.group_backend:
            return "nccl" if "nccl" in self.group_backend.lower() else "gloo"
        return "nccl" if use_gpu and not shares_gpu else "gloo"

    def connect(self, spec: WorkerSpec, store_fd: int | None) -> None:
        from trainwire.torch._process_group import join

        join(spec, store_fd, self.group_backend or self.backend(bool(spec.gpus), spec.shares_gpu), self.timeout_s)

    def disconnect(self) -> None:
        from trainwire.torch._process_group import leave

        leave()

    def blames_peer(self, error: BaseException) -> bool:
        return isinstance(error, RuntimeError) and PEER_ERRORS.search(str(error)) is not None

    def count_collectives(self) -> int | None:
        count: int | None = count_collectives()
        return count


@dataclass(frozen=True)
class TorchScript(Torch):
    """Leaves the worker as torchrun would: ready for the script's own `init_process_group`."""

    uses_torch: bool = True  # False if that is not known
    writes_tf_config: bool = False

    def needed_module(self) -> str:
        return "torch" if self.uses_torch else ""

    def default_threads(self, workers_on_host: int) -> int | None:
        """As under torchrun. Another number would add floats in another order, and end with other weights."""
        return 1 if self.uses_torch and workers_on_host > 1 else None

    def prepare(self, spec: WorkerSpec, store_fd: int | None) -> None:
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        os.environ.setdefault(FAST_VARIABLE, "1")
        pin_frameworks()
        if store_fd is not None:
            start_store(spec, store_fd, self.timeout_s, on_demand=not self.uses_torch)

    def connect(self, spec: WorkerSpec, store_fd: int | None) -> None:
        """The script does."""

    def disconnect(self) -> None:
        """Its groups are its own, as under torchrun. On NCCL, destroying one waits for ever for a CUDA graph."""
