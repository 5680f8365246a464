"""A worker's side of the trainer: the operator, and its place in the data, kept between calls."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from trainwire import get_context
from trainwire.sgd.torch._operator import TrainingOperator
from trainwire.sgd.torch.constants import NUM_STEPS, USE_FP16
from trainwire.sgd.utils import BATCH_SIZE
from trainwire.torch import get_device

_runner: Runner | None = None


class Passes:
    """A loader's batches. A call that stops early leaves the rest of its pass to the next."""

    def __init__(self, name: str, loader: Callable[[], Any]) -> None:
        self.begun = 0
        self._name = name
        self._loader = loader
        self._rest: Iterator[Any] = iter(())

    def take(self, steps: int | None) -> Iterator[Any]:
        """To the end of a pass, or exactly `steps` batches from as many passes as that needs."""
        return self._batches(endless=False) if steps is None else itertools.islice(self._batches(endless=True), steps)

    def restart(self, begun: int) -> None:
        self.begun, self._rest = begun, iter(())

    def _batches(self, endless: bool) -> Iterator[Any]:
        is_fresh = False
        while True:
            is_empty = True
            for batch in self._rest:  # not `yield from`, which would close it when the caller stops early
                is_empty = False
                yield batch
            if is_fresh if is_empty else not endless:
                return
            self._begin()
            is_fresh = True

    def _begin(self) -> None:
        loader = self._loader()
        if loader is None:
            raise RuntimeError(f"The operator has no {self._name}: pass one to register_data in its setup.")
        batch_sampler = getattr(loader, "batch_sampler", None)
        for sampler in (getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)):
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(self.begun)
                break
        self.begun += 1
        self._rest = iter(loader)


class Runner:
    def __init__(self, operator: TrainingOperator) -> None:
        self._operator = operator
        self._parts = operator._registered
        self._training = Passes("train_loader", lambda: self._parts.train_loader)
        self._validation = Passes("validation_loader", lambda: self._parts.validation_loader)

    def train(self, steps: int | None, profile: bool, info: dict[str, Any]) -> dict[str, Any]:
        info = {**info, NUM_STEPS: steps, USE_FP16: False, "epoch_idx": self._training.begun}
        stats = self._timed("train_epoch", self._operator.train_epoch, self._training.take(steps), info, profile)
        return {"epoch": self._training.begun, **stats}

    def validate(self, steps: int | None, profile: bool, info: dict[str, Any]) -> dict[str, Any]:
        return self._timed("validation", self._operator.validate, self._validation.take(steps), info, profile)

    def apply(self, function: Callable[[TrainingOperator], Any]) -> Any:
        return function(self._operator)

    def step_schedulers(self, metric: Any) -> None:
        for scheduler in self._parts.schedulers:
            scheduler.step(metric)

    def models(self) -> bytes:
        return pack(self._parts.models)

    def state(self) -> bytes:
        states = {kind: [part.state_dict() for part in parts] for kind, parts in self._stateful().items()}
        return pack({"epoch": self._training.begun, "operator": self._operator.state_dict(), **states})

    def load_state(self, packed: bytes) -> None:
        state = unpack(packed)
        for kind, parts in self._stateful().items():
            if len(saved := state.get(kind, ())) != len(parts):
                raise ValueError(f"The state holds {len(saved)} {kind}, and the operator registered {len(parts)}.")
        for kind, parts in self._stateful().items():
            for part, saved in zip(parts, state[kind], strict=True):
                part.load_state_dict(saved)
        self._training.restart(state["epoch"])
        self._operator.load_state_dict(state["operator"])

    def _stateful(self) -> dict[str, list[Any]]:
        schedulers = {"schedulers": self._parts.schedulers} if self._parts.schedulers else {}
        return {"models": self._parts.models, "optimizers": self._parts.optimizers, **schedulers}

    def _timed(
        self, name: str, method: Callable[..., Any], batches: Iterator[Any], info: dict[str, Any], profile: bool
    ) -> dict[str, Any]:
        timers = self._operator.timers
        timers.reset()
        with timers.record(name):
            stats = method(batches, info)
        if not isinstance(stats, dict):
            raise TypeError(f"{method.__name__} must return a dict of statistics, not {type(stats).__name__}.")
        return {**stats, "profile": timers.stats()} if profile else stats


def start(operator_class: type[TrainingOperator], config: dict[str, Any], options: dict[str, Any]) -> None:
    global _runner
    context, device = get_context(), get_device()
    workers = context.get_world_size()
    if BATCH_SIZE in config:
        config = {**config, BATCH_SIZE: config[BATCH_SIZE] // workers}
    options = {**options, "world_rank": context.get_world_rank(), "local_rank": context.get_local_rank()}
    _runner = Runner(operator_class(config, is_distributed=workers > 1, device=device, **options))


def call(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_runner, *arguments)


# Models and states as bytes, for the way between the driver and the workers, and for files.


def pack(value: Any) -> bytes:
    """Unlike a plain pickle, it opens on a host that lacks the GPU that its tensors were on."""
    import torch

    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=cloudpickle)
    return buffer.getvalue()


def unpack(packed: bytes, to_cpu: bool = False) -> Any:
    import torch

    def place(storage: Any, origin: str) -> Any:
        return storage.cuda() if origin.startswith("cuda") and not to_cpu and torch.cuda.is_available() else storage

    return torch.load(io.BytesIO(packed), map_location=place, weights_only=False)
