"""A trainer's weights, optimizers and schedulers, without the weights that are frozen."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from trainwire.torch._progress.objects import StatefulObjects, sample
from trainwire.torch._progress.serialization import bytes_of, local_part

_SAMPLED = 16
_ENGINE_COUNTS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")


class TrainedObjects(StatefulObjects):
    """A weight that no optimizer trains is kept only once it has changed, as a moving average does."""

    def __init__(
        self,
        modules: Mapping[str, torch.nn.Module],
        optimizers: Mapping[str, Any],
        settings: Mapping[str, Any],
        engine: Any = None,
    ) -> None:
        """`settings`: schedulers and scalers. A DeepSpeed `engine` has its own optimizer."""
        self.engine = engine
        with_weights = {name: one for name, one in modules.items() if next(one.parameters(), None) is not None}
        super().__init__({**with_weights, **({} if engine else optimizers), **settings}, alike=settings.keys())
        parts = [part for module in self.modules.values() for part in module.modules()]
        self._sharded: list[Any] = [
            one for one in parts if any(kind.__name__ == "FSDPModule" for kind in type(one).__mro__)
        ]
        self._reshard()
        self._weights = _named_weights(self.modules)
        self._first_trained = self._trained_now()
        floats = [
            [one for one in some if one.is_floating_point()]
            for some in (self.trained.values(), *self._untrained.values())
        ]
        self._ends = [some[:1] + some[-1:] for some in floats]
        self._frozen_at_start = {
            key: fingerprint([weight]) for key, weight in self._weights if id(weight) not in self._first_trained
        }

    @property
    def trains_as_at_start(self) -> bool:
        """Weights that are unfrozen later are not averaged by DDP."""
        return self._trained_now() <= self._first_trained

    @property
    def bytes_to_keep(self) -> int:
        """A guess, for before the optimizer has its state."""
        return 3 * sum(local_part(weight).nbytes for _, weight in self._weights if id(weight) in self._first_trained)

    def are_finite(self) -> bool:
        if self.engine:  # its optimizer holds this rank's part of the weights, in full precision
            inner = getattr(self.engine.optimizer, "optimizer", self.engine.optimizer)
            parts = getattr(self.engine.optimizer, "fp32_partitioned_groups_flat", None)
            weights = parts or [weight for group in inner.param_groups for weight in group["params"]]
            return not any(weight.numel() and weight.amax().isnan() for weight in weights)
        return super().are_finite()

    def sample(self) -> list[torch.Tensor]:
        """It shows that something other than an optimizer has changed the weights."""
        return [values for ends in self._ends for values in sample(ends)]

    def large(self) -> dict[str, Any]:
        self._reshard()
        states: dict[str, Any] = {name: _saved_buffers(module) for name, module in self.modules.items()}
        trained = self._trained_now()
        for (name, key), weight in self._weights:
            if id(weight) in trained or self._frozen_at_start.get((name, key)) != fingerprint([weight]):
                states[name][key] = weight.detach()
        states |= self._optimizer_states()
        frozen = tuple(key for key, weight in self._weights if not weight.requires_grad)
        if set(frozen) != self._frozen_at_start.keys():
            states["frozen"] = (frozen,)  # a tuple is one entry of a checkpoint
        return states | ({"engine": (_engine_state(self.engine),)} if self.engine else {})

    @torch.no_grad()
    def load_large(self, states: Mapping[str, Any]) -> None:
        self._reshard()
        frozen = set(map(tuple, states["frozen"][0])) if "frozen" in states else None
        for (name, key), weight in self._weights:
            if frozen is not None and weight.is_floating_point():
                weight.requires_grad_((name, key) not in frozen)
            if key in states.get(name, ()):
                weight.copy_(states[name][key])
        for name, module in self.modules.items():
            for key, buffer in module.named_buffers():
                if (saved := states.get(name, {}).get(key)) is not None and saved.shape == buffer.shape:
                    buffer.copy_(saved)
        for name, optimizer in self.optimizers.items():
            self._regroup(optimizer, states[name]["param_groups"])
            optimizer.load_state_dict(states[name])
        if self.engine:
            _load_engine(self.engine, states["engine"][0])

    def _regroup(self, optimizer: torch.optim.Optimizer, saved: list[dict[str, Any]]) -> None:
        """A callback may have given the optimizer more weights, in an epoch that is not run again."""
        weights = {key: weight for (_, key), weight in self._weights}
        is_same = [len(group["params"]) for group in optimizer.param_groups] == [len(one["params"]) for one in saved]
        if not is_same and all(key in weights for group in saved for key in group["params"]):
            optimizer.param_groups = [group | {"params": [weights[key] for key in group["params"]]} for group in saved]

    def _trained_now(self) -> set[int]:
        groups = [group for optimizer in self._wrapped_optimizers.values() for group in optimizer.param_groups]
        weights = self.engine.parameters() if self.engine else [one for group in groups for one in group["params"]]
        return {id(weight) for weight in weights if weight.requires_grad}

    def _reshard(self) -> None:
        """After an evaluation, FSDP2's modules may still show their whole weights."""
        for part in self._sharded:
            part.reshard()


def describe_weights(model: torch.nn.Module) -> dict[str, str]:
    """The frozen ones are not kept, so they must be the same again."""
    weights = [(name, weight) for name, weight in model.named_parameters() if not is_lazy(weight)]
    trained = [(name, tuple(weight.shape), weight.dtype) for name, weight in weights if weight.requires_grad]
    frozen = fingerprint(weight for _, weight in weights if not weight.requires_grad)
    return {
        "the checksum of the trained weights' shapes": f"{zlib.crc32(ascii(trained).encode()):08x}",
        "the checksum of the frozen weights": f"{frozen:08x}",
    }


def fingerprint(weights: Iterable[torch.Tensor]) -> int:
    """Of a few values of each."""
    checksum = 0
    for weight in weights:
        values = local_part(weight)
        if type(values) is not torch.Tensor:  # a quantized one, of which only some kinds can be sliced
            values = values.as_subclass(torch.Tensor) if values.data_ptr() else torch.empty(0)
        if values.numel() and not values.is_meta:
            values = values.reshape(-1)
            checksum = zlib.crc32(bytes_of(values[:: (len(values) // _SAMPLED) | 1].clone()), checksum)
    return checksum


def _named_weights(modules: Mapping[str, torch.nn.Module]) -> list[tuple[tuple[str, str], torch.Tensor]]:
    """But for those that ZeRO-3 has partitioned, which are in its optimizer's state."""
    found = {
        id(weight): ((name, key), weight)
        for name, module in reversed(list(modules.items()))
        for key, weight in module.named_parameters()
    }
    return [one for one in found.values() if not hasattr(one[1], "ds_id")]


def _saved_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Without `state_dict()`, which packs quantized weights anew."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, part in module.named_modules()
        for name, buffer in part._buffers.items()
        if buffer is not None and name not in part._non_persistent_buffers_set
    }


def _engine_state(engine: Any) -> dict[str, Any]:
    """As `save_checkpoint` has it, which would write files and wait for the other ranks."""
    counts = {name: getattr(engine, name) for name in _ENGINE_COUNTS}
    scheduler = engine.lr_scheduler and engine.lr_scheduler.state_dict()
    return {"optimizer": engine.optimizer.state_dict(), "scheduler": scheduler, "counts": counts}


def _load_engine(engine: Any, state: dict[str, Any]) -> None:
    optimizer = engine.optimizer
    getattr(optimizer, "checkpoint_event_prologue", bool)()
    if "state_dict_list" in inspect.signature(optimizer.load_state_dict).parameters:  # each rank reads only its own
        optimizer.load_state_dict([state["optimizer"]] * engine.seq_dp_world_size, load_from_fp32_weights=True)
    else:
        optimizer.load_state_dict(state["optimizer"])
    getattr(optimizer, "checkpoint_event_epilogue", bool)()
    if state["scheduler"]:
        engine.lr_scheduler.load_state_dict(state["scheduler"])
    for name, count in state["counts"].items():
        setattr(engine, name, count)


def engine_obstacle(engine: Any) -> str:
    """Why this DeepSpeed engine's state cannot be kept, if it cannot."""
    if not all(hasattr(engine, name) for name in (*_ENGINE_COUNTS, "seq_dp_world_size", "zero_nvme_offload_optimizer")):
        return "this version of DeepSpeed"
    if engine.zero_nvme_offload_optimizer():
        return "an optimizer on NVMe"
    return "DeepSpeed's elastic checkpoints" if engine.zero_elastic_checkpoint() else ""
