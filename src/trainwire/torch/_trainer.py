"""The PyTorch trainer, and PyTorch's part in a run."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trainwire._agent.worker.forking import import_torch_for_workers, tell_libraries_the_rank
from trainwire._agent.worker.specs import START_TIMEOUT_S, Framework, WorkerSpec
from trainwire._agent.worker.threads import start_thread
from trainwire._boot._trainwire_ddp.settings import FAST_VARIABLE
from trainwire._boot._trainwire_hooks import pin_frameworks
from trainwire._boot._trainwire_torch import PEER_ERRORS, count_collectives
from trainwire._net.report import Backend
from trainwire._run.config import RunConfig, ScalingConfig, check_choice, check_seconds, check_type, own_config
from trainwire._run.config.run import ValidationConfig
from trainwire._run.storage.checkpoint import Checkpoint
from trainwire._supervisor.datasets import DataConfig
from trainwire._supervisor.trainer import Trainer

PRELOAD = __name__
PRELOAD_WITHOUT_DYNAMO = f"{PRELOAD}:preload_without_dynamo"
_PROCESS_GROUP = "trainwire.torch._process_group"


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


@dataclass(frozen=True)
class Torch(Framework):
    """PyTorch's part in a run, as the driver holds it."""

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
        tell_libraries_the_rank(spec.rank, spec.local_rank)
        if store_fd is not None:
            _start_store(spec, store_fd, self.timeout_s, on_demand=not self.uses_torch)

    def connect(self, spec: WorkerSpec, store_fd: int | None) -> None:
        """The script does."""

    def disconnect(self) -> None:
        """Its groups are its own, as under torchrun. On NCCL, destroying one waits for ever for a CUDA graph."""


# What the fork server imports once for all of a host's workers.


def preload(*libraries: str) -> bool:
    # The first optimizer or DDP model imports torch._dynamo, which takes as long as torch itself.
    return import_torch_for_workers(_PROCESS_GROUP, "torch._dynamo", libraries=libraries)


def preload_without_dynamo() -> bool:
    return import_torch_for_workers(_PROCESS_GROUP)


preload_for_check = preload_without_dynamo


def _start_store(spec: WorkerSpec, listening_fd: int, timeout_s: float, on_demand: bool) -> None:
    """Serves a script's store from a process of its own, as torchrun's agent does. That ends with the worker.

    So the worker need not import PyTorch before the script does, and the script may replace itself with `os.exec`.
    """
    worker = os.getpid()
    if child := os.fork():
        os.close(listening_fd)
        os.waitpid(child, 0)
        return
    try:
        if os.fork() == 0:  # a grandchild, which a script that waits for all its children does not see
            start_thread(lambda: _exit_after(worker))
            _serve_store(spec, listening_fd, timeout_s, on_demand)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _exit_after(worker: int) -> None:
    """The group of a worker that ends well is not killed."""
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(worker).wait()
    os._exit(0)


def _serve_store(spec: WorkerSpec, listening_fd: int, timeout_s: float, on_demand: bool) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a script that saves on one of these may still need the store
    if on_demand:
        poller = select.poll()
        poller.register(listening_fd, select.POLLIN)
        poller.poll()
    from trainwire.torch._process_group import open_store

    open_store(spec, listening_fd, timeout_s)
    while True:
        signal.pause()
