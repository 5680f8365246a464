"""The driver's side of a RaySGD script."""

from __future__ import annotations

import math
import numbers
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwire import TrainingFailedError, WorkerGroup
from trainwire._agent.worker.specs import Framework, WorkerSpec
from trainwire._run.config import check_choice, check_count, check_type, refuse_if
from trainwire._run.storage.paths import write_atomically
from trainwire._supervisor import pickling
from trainwire._supervisor.lifecycle.failures import Fault
from trainwire.sgd.torch import _runner
from trainwire.sgd.torch._operator import TrainingOperator
from trainwire.sgd.torch._runner import Runner, pack, unpack
from trainwire.sgd.torch.constants import SCHEDULER_STEP_BATCH, SCHEDULER_STEP_EPOCH, SCHEDULER_STEP_MANUAL
from trainwire.sgd.utils import BATCH_SIZE, NUM_SAMPLES
from trainwire.torch import TorchConfig
from trainwire.torch._trainer import Torch

_Stats = dict[str, Any]
_STATE_KEYS = ("epoch", "operator", "models", "optimizers")


class TorchTrainer:
    """Starts workers that each hold a TrainingOperator, and keeps them until `shutdown()`."""

    def __init__(
        self,
        *,
        training_operator_cls: type[TrainingOperator],
        initialization_hook: Callable[[], Any] | None = None,
        config: dict[str, Any] | None = None,
        num_workers: int = 1,
        num_cpus_per_worker: float = 1,
        use_gpu: bool | str = "auto",
        backend: str = "auto",
        wrap_ddp: bool = True,
        timeout_s: int = 1800,
        use_fp16: bool = False,
        use_tqdm: bool = False,
        add_dist_sampler: bool = True,
        scheduler_step_freq: str | None = None,
        use_local: bool = False,
    ) -> None:
        if not (isinstance(training_operator_cls, type) and issubclass(training_operator_cls, TrainingOperator)):
            raise TypeError(
                f"training_operator_cls must be a subclass of trainwire.sgd.TrainingOperator: {training_operator_cls!r}"
            )
        refuse_if(use_fp16, "TorchTrainer(use_fp16)", "it needs Apex. Use torch.autocast in train_batch.")
        refuse_if(use_local, "TorchTrainer(use_local)", "no worker runs in the driver. Use apply_all_operators.")
        if initialization_hook is not None and not callable(initialization_hook):
            raise TypeError(f"initialization_hook must be a function, not {type(initialization_hook).__name__}.")
        if scheduler_step_freq is not None:
            moments = (SCHEDULER_STEP_BATCH, SCHEDULER_STEP_EPOCH, SCHEDULER_STEP_MANUAL)
            check_choice("TorchTrainer(scheduler_step_freq={!r})", scheduler_step_freq, moments)
        check_type("config", config, dict)
        check_count("TorchTrainer(num_workers={!r})", num_workers, 1)
        self.config = {} if config is None else config
        if BATCH_SIZE in self.config:
            _check_batch_size(self.config[BATCH_SIZE], num_workers)
        self.use_gpu = _has_gpu() if use_gpu == "auto" else use_gpu
        check_type("use_gpu", self.use_gpu, bool)
        if backend == "nccl" and not self.use_gpu:
            raise ValueError("TorchTrainer(backend='nccl') needs use_gpu=True.")

        self._torch_config = TorchConfig(None if backend == "auto" else backend, timeout_s=timeout_s)
        self._hook = initialization_hook
        self._scaling = {"num_workers": num_workers, "resources_per_worker": {"CPU": num_cpus_per_worker}}
        self._operator_class = training_operator_cls
        self._options = {
            "use_gpu": self.use_gpu,
            "use_tqdm": use_tqdm,
            "wrap_ddp": wrap_ddp,
            "add_dist_sampler": add_dist_sampler,
            "scheduler_step_freq": scheduler_step_freq,
        }
        self._group = self._start()

    def train(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        max_retries: int = 3,
        info: dict[str, Any] | None = None,
    ) -> Any:
        """Trains for an epoch, or for `num_steps` batches. Returns the mean statistics, or each worker's in a list.

        If a worker dies during it, the call starts again on new workers, from the state in which it began.
        """
        check_count("train(max_retries={!r})", max_retries, 0)
        arguments = _pass_arguments("train", num_steps, profile, info)
        before = self._first(Runner.state) if max_retries else b""
        while True:
            try:
                stats = self._each(Runner.train, *arguments)
                return _reduced(stats) if reduce_results else stats
            except TrainingFailedError as error:
                if not (max_retries and self._group.lost_a_worker):
                    raise
                cause = str(error).partition("\n")[0]
                print(f"trainwire: {cause} This train() starts again on new workers.", file=sys.stderr)
            max_retries -= 1
            self._group = self._start()
            self._each(Runner.load_state, before)

    def validate(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        info: dict[str, Any] | None = None,
    ) -> Any:
        """As `train`, on the validation loader."""
        stats = self._each(Runner.validate, *_pass_arguments("validate", num_steps, profile, info))
        return _reduced(stats) if reduce_results else stats

    def apply_all_workers(self, fn: Callable[[], Any]) -> list[Any]:
        """Calls `fn` on every worker, and returns the results by rank."""
        return self._group.execute(fn)

    def apply_all_operators(self, fn: Callable[[TrainingOperator], Any]) -> list[Any]:
        """Calls `fn` with each worker's operator, and returns the results by rank."""
        return self._each(Runner.apply, fn)

    def update_scheduler(self, metric: Any) -> None:
        """Calls `step(metric)` on every scheduler."""
        self._each(Runner.step_schedulers, metric)

    def get_model(self, to_cpu: bool = False) -> Any:
        """A copy of rank 0's model, or a list if several were registered."""
        models = unpack(self._first(Runner.models), to_cpu)
        return models[0] if len(models) == 1 else models

    def state_dict(self) -> dict[str, Any]:
        """Rank 0's `models`, `optimizers`, `schedulers`, `operator` and `epoch`."""
        return dict(unpack(self._first(Runner.state)))

    def load_state_dict(self, state_dict: Mapping[str, Any], blocking: bool = False) -> None:
        """It always waits for the workers, so that an error shows here."""
        if missing := [key for key in _STATE_KEYS if not isinstance(state_dict, Mapping) or key not in state_dict]:
            raise ValueError(f"This is not what a TorchTrainer's state_dict() returns: it lacks {', '.join(missing)}.")
        self._each(Runner.load_state, pack(state_dict))

    def save(self, checkpoint: str | os.PathLike[str]) -> str | os.PathLike[str]:
        """Writes `state_dict()` to this file on the driver, for `load` or `torch.load`."""
        write_atomically(Path(checkpoint), self._first(Runner.state))
        return checkpoint

    def load(self, checkpoint: str | os.PathLike[str]) -> None:
        """The file is a pickle, so load only one that you trust."""
        self.load_state_dict(unpack(Path(checkpoint).read_bytes()))

    def shutdown(self, force: bool = False) -> None:
        """Ends the workers. No call is ever left running, so `force` changes nothing."""
        self._group.shutdown()

    def _start(self) -> TorchGroup:
        group = TorchGroup(self._torch_config, self._hook, use_gpu=self.use_gpu, **self._scaling)
        try:
            group.execute(_runner.start, self._operator_class, self.config, self._options)
        except BaseException:
            group.shutdown()
            raise
        return group

    def _each(self, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        return self._group.execute(_runner.call, method, *arguments)

    def _first(self, method: Callable[[Runner], bytes]) -> bytes:
        return bytes(self._group.execute_single(0, _runner.call, method))


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _check_batch_size(size: int, workers: int) -> None:
    check_count("config[BATCH_SIZE] = {!r}, which the workers share", size, workers)
    if spare := size % workers:
        warnings.warn(
            f"config[BATCH_SIZE] = {size} does not divide among {workers} workers, so a batch has {size - spare}.",
            stacklevel=3,
        )


def _pass_arguments(caller: str, steps: int | None, profile: bool, info: _Stats | None) -> tuple[Any, ...]:
    if steps is not None:
        check_count(f"{caller}(num_steps={{!r}})", steps, 0)
    check_type(f"{caller}(info)", info, dict)
    return steps, profile, info or {}


def _reduced(by_rank: list[_Stats]) -> _Stats:
    """Samples are summed, other numbers are averaged, and the rest is rank 0's."""
    reduced = dict(by_rank[0])
    for key, first in by_rank[0].items():
        if isinstance(first, numbers.Real):
            known = [value for stats in by_rank if not math.isnan(value := stats.get(key, math.nan))]
            reduced[key] = sum(map(float, known)) / len(known) if known else math.nan
    return {**reduced, NUM_SAMPLES: sum(stats.get(NUM_SAMPLES, math.nan) for stats in by_rank)}


@dataclass(frozen=True)
class _TorchAfterHook(Torch):
    """Hooks set variables that NCCL reads once, so they run before the group is made."""

    hook: bytes = b""

    def connect(self, spec: WorkerSpec, store_fd: int | None) -> None:
        if hook := pickle.loads(self.hook):
            hook()
        super().connect(spec, store_fd)


def lost_a_worker(fault: Fault) -> bool:
    """Ray notices a lost host long after its peers do, so their broken connections may be all that there is."""
    if fault.kind == "raised":
        return all(map(Torch().blames_peer, getattr(fault.error, "worker_failures", {}).values()))
    return fault.kind not in ("hang", "fatal")


class TorchGroup(WorkerGroup):
    """Workers that live between calls, joined in a process group."""

    def __init__(self, config: TorchConfig, hook: Callable[[], Any] | None, **scaling: Any) -> None:
        self._torch = _TorchAfterHook(config.backend, config.timeout_s, hook=pickling.pack(hook))
        super().__init__(**scaling)

    def _framework(self) -> Framework:
        return self._torch

    @property
    def lost_a_worker(self) -> bool:
        """As opposed to an error in the user's code, which would only come again."""
        return self._fault is not None and lost_a_worker(self._fault)
