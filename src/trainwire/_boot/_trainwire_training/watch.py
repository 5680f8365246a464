"""Puts the hooks into PyTorch, once the job has imported it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .._trainwire_hooks import on_file_event, when_imported
from .files import FileWatch
from .finite import FiniteWatch
from .gpu_time import GpuTimer
from .loaders import LoaderWatch
from .looking import Observer
from .models import Models
from .settings import describe_start
from .sharding import ShardingWatch
from .weights import WeightWatch

ON_WRONG_VARIABLE = "TRAINWIRE_ON_WRONG"
ON_WRONG = ("warn", "fail", "ignore")
_FSDP_STATES = ("torch.distributed.fsdp._fully_shard._fsdp_state", "torch.distributed._composable.fsdp._fsdp_state")


def on_wrong(environ: Mapping[str, str]) -> str:
    if (text := environ.get(ON_WRONG_VARIABLE, "").strip().lower() or "warn") not in ON_WRONG:
        raise ValueError(f"{ON_WRONG_VARIABLE} is {text!r}, and must be warn, fail or ignore.")
    return text


class TrainingWatch:
    """`send` gets plain data in the form of an `observations.Observation`. Nothing here raises."""

    def __init__(self, send: Callable[[dict[str, Any]], None], has_peers: bool) -> None:
        self._send = send
        self._has_peers = has_peers
        self._observer: Observer | None = None
        self._has_described = False
        self._all_reduces = 0
        if os.environ.get(ON_WRONG_VARIABLE, "").strip().lower() != "ignore":
            when_imported("torch", self._begin)

    def take_time_use(self) -> dict[str, Any]:
        """Fields of a `TimeUse`, since the last call. Any thread may ask."""
        if not (self._observer and self._observer.is_on):
            return {}
        before = self._all_reduces
        with contextlib.suppress(RuntimeError):  # a model is being made
            self._all_reduces = max((model.all_reduces for model in self._models.all()), default=0)
        all_reduces = max(self._all_reduces - before, 0)
        return {"all_reduces": all_reduces, "sharding": self._sharding.facts(), "gpu_s": self._gpu.take()}

    def batches_in_epoch(self) -> int:
        return self._loaders.length if self._observer else 0

    def finish(self) -> None:
        """The job's code has ended. What is still on a device stays unread, since that may wait for a dead peer."""
        if observer := self._observer:
            observer.guarded(self._say_the_rest)()
            observer.is_on = False

    def _begin(self, torch: Any) -> None:
        with contextlib.suppress(Exception):  # this PyTorch is too old
            observer = Observer(self._send, torch)
            self._finite = finite = FiniteWatch(observer)
            self._loaders, self._files = LoaderWatch(observer), FileWatch(observer)
            self._models = models = Models(observer, self._loaders, finite)
            self._weights = WeightWatch(observer, models, finite)
            self._sharding, self._gpu = ShardingWatch(observer), GpuTimer(torch.cuda)
            self._observer = observer
            self._follow(torch, observer)

    def _follow(self, torch: Any, observer: Observer) -> None:
        optimizers, weights = sys.modules["torch.optim.optimizer"], self._weights
        optimizers.register_optimizer_step_pre_hook(observer.guarded(weights.before_step))
        optimizers.register_optimizer_step_post_hook(observer.guarded(self._after_step))
        observer.before(optimizers.Optimizer, "add_param_group", self._hear_optimizer)
        observer.before(torch.autograd, "_engine_run_backward", self._hear_backward)
        self._loaders.follow(sys.modules["torch.utils.data.dataloader"])
        if torch.version.cuda or torch.version.hip:
            self._time_gpu(torch, observer)
        if not self._has_peers:
            return
        observer.before(optimizers.Optimizer, "load_state_dict", lambda *_, **__: weights.hear_load("optimizer"))
        observer.before(torch.nn.Module, "load_state_dict", lambda *_, **__: weights.hear_load("weights"))
        self._models.follow_ddp(sys.modules["torch.nn.parallel.distributed"])
        for name in _FSDP_STATES:
            when_imported(name, observer.guarded(self._follow_fsdp, in_any_thread=True))
        when_imported("deepspeed.runtime.engine", observer.guarded(self._follow_deepspeed, in_any_thread=True))
        on_file_event("open", observer.guarded(self._files.hear_open))
        on_file_event("exec", observer.guarded(self._files.hear_import))
        observer.before(torch.serialization, "_open_zipfile_writer", self._files.hear_write)
        when_imported(
            "safetensors.torch", functools.partial(observer.before, name="serialize_file", look=self._hear_saving)
        )

    def _follow_fsdp(self, module: Any) -> None:
        assert self._observer
        self._models.follow_fsdp(module)
        self._observer.before(module.FSDPState, "_root_pre_forward", self._hear_sharded_forward)

    def _hear_sharded_forward(self, state: Any, *arguments: Any) -> None:
        self._sharding.hear_fsdp_forward(state, *arguments)
        if state._is_root:
            self._gpu.begin("other")  # with its collectives, it says nothing of this GPU's speed

    def _follow_deepspeed(self, module: Any) -> None:
        assert self._observer
        self._observer.before(module.DeepSpeedEngine, "forward", self._sharding.hear_deepspeed_forward)
        self._observer.before(module.DeepSpeedEngine, "forward", lambda *_, **__: self._gpu.begin("other"))

    def _time_gpu(self, torch: Any, observer: Observer) -> None:
        optimizers, begin = sys.modules["torch.optim.optimizer"], self._gpu.begin

        def outside_backward(part: str) -> Callable[..., None]:
            return lambda *_, **__: begin(part) if torch._C._current_graph_task_id() == -1 else None

        optimizers.register_optimizer_step_pre_hook(observer.guarded(outside_backward("update")))
        optimizers.register_optimizer_step_post_hook(observer.guarded(outside_backward("idle")))
        observer.before(torch.autograd, "_engine_run_backward", outside_backward("backward"))
        observer.after(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", outside_backward("other"))
        observer.before(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", outside_backward("idle"))
        ddp = torch.nn.parallel.DistributedDataParallel
        observer.after(ddp, "_pre_forward", lambda *_: begin("forward" if torch.is_grad_enabled() else "other"))

    def _hear_saving(self, tensors: object, filename: Any, *_: object, **__: object) -> None:
        self._files.hear_write(filename)

    def _hear_optimizer(self, optimizer: Any, *_: object, **__: object) -> None:
        self._loaders.optimizers += not optimizer.param_groups
        self._weights.learning.hear_optimizer(optimizer)

    def _hear_backward(self, tensors: Any, *_: object, accumulate_grad: bool = False, **__: object) -> None:
        assert self._observer
        if accumulate_grad and tensors and self._observer.torch._C._current_graph_task_id() == -1:
            self._models.hear_backward()
            if (loss := self._observer.dense(tensors[0])) is not None and loss.numel() == 1:
                self._finite.hear_loss(loss)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        assert self._observer
        self._weights.after_step(optimizer)
        self._sharding.hear_step(optimizer)
        if not self._has_described and (models := [one for one in self._models.all() if len(one.ranks) > 1]):
            self._has_described = True
            values = describe_start(self._observer.torch, self._files.configs, self._files.sources)
            self._observer.send("start", ranks=models[0].ranks, values=values)

    def _say_the_rest(self) -> None:
        assert self._observer
        self._weights.learning.stop_hearing_calls()
        self._finite.read()
        self._models.finish()
        self._observer.send("end")
