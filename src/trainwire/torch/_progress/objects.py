"""The script's objects, sorted by how they change, and so by how they are kept.

Large ones are read only when they are saved. Small ones are copied before each step.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader

from trainwire.torch._progress.packing import Meshes, bytes_of, is_sharded, local_part, pack
from trainwire.torch._randomness import is_generator

_SMALL_BYTES = 1 << 18
_SAMPLED = 32
_SAME_ON_ALL_RANKS = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau, torch.amp.GradScaler)


class Objects:
    def __init__(self, given: Mapping[str, Any], alike: Collection[str] = ()) -> None:
        """`alike` names small objects that all ranks have alike, and whose `state_dict()` is a copy.

        Such an object also has `given()`: that state, with only the parts that the script sets.
        """
        self.generators: list[object] = []
        self.modules: dict[str, torch.nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.own: dict[str, Any] = {}
        self._wrapped_optimizers: dict[str, Optimizer] = {}
        self._alike: dict[str, Any] = {}
        self._other_large: dict[str, Any] = {}
        self._trainers = set(alike)
        for name, value in given.items():
            self._sort(name, value, name in alike)
        self.trained = {id(weight): weight for weight in _weights_of(self._wrapped_optimizers.values())}
        self._untrained = {
            name: untrained
            for name, module in self.modules.items()
            if (untrained := [weight for weight in module.parameters() if id(weight) not in self.trained])
        }
        self._has_tensor_settings = any(
            isinstance(value, torch.Tensor)
            for optimizer in self._wrapped_optimizers.values()
            for group in optimizer.param_groups
            for value in group.values()
        )

    @property
    def meshes(self) -> Meshes:
        weights: list[Any] = [weight for module in self.modules.values() for weight in module.parameters()]
        return {weight.device_mesh.mesh_dim_names: weight.device_mesh for weight in weights if is_sharded(weight)}

    @property
    def has_optimizer_by_rank(self) -> bool:
        return any(map(_differs_by_rank, self._wrapped_optimizers.values()))

    @property
    def schedules(self) -> list[str]:
        """The names of schedulers whose rate follows from all their steps so far."""
        plateau = lr_scheduler.ReduceLROnPlateau
        kept = {name: value for name, value in self._alike.items() if isinstance(value, lr_scheduler.LRScheduler)}
        return [name for name, value in kept.items() if not isinstance(value, plateau)]

    @property
    def classes(self) -> dict[str, str]:
        """Of the objects whose state means something else to another class."""
        kept = self.optimizers | {name: self._alike[name] for name in self.schedules}
        return {name: type(value).__name__ for name, value in kept.items()}

    def given_states(self, with_large: bool = True) -> tuple[dict[str, Any], dict[str, Any]]:
        """Where the script's own values are: the settings, and the states of its other objects."""
        others = self.own | (self._other_large if with_large else {})
        settings = self.settings() | {name: self._alike[name].given() for name in self._trainers}
        return settings, {name: value.state_dict() for name, value in others.items()}

    def other_large(self, states: Mapping[str, Any]) -> dict[str, Any]:
        return {name: state for name, state in states.items() if name in self._other_large}

    def large(self) -> dict[str, Any]:
        """The objects' own tensors, under the names that `torch.distributed.checkpoint.state_dict` gives them."""
        modules = {name: module.state_dict() for name, module in self.modules.items()}  # FSDP2 first shards again
        names = {id(weight): name for module in self.modules.values() for name, weight in module.named_parameters()}
        return (
            modules
            | {name: _by_weight_name(optimizer, names) for name, optimizer in self.optimizers.items()}
            | {name: value.state_dict() for name, value in self._other_large.items()}
        )

    def load_large(self, states: Mapping[str, Any]) -> None:
        for name, value in (self.modules | self.optimizers | self._other_large).items():
            value.load_state_dict(_state_of(name, states))

    def settings(self) -> dict[str, Any]:
        states: dict[str, Any] = {name: value.state_dict() for name, value in self._alike.items()}
        for name, optimizer in self._wrapped_optimizers.items():
            states[name] = groups = [dict(group) for group in optimizer.param_groups]
            for group in groups:
                del group["params"]
        return copy.deepcopy(states) if self._has_tensor_settings else states

    def load_settings(self, states: Mapping[str, Any]) -> None:
        states = copy.deepcopy(states)
        for name, value in self._alike.items():
            value.load_state_dict(_state_of(name, states))
        for name, optimizer in self._wrapped_optimizers.items():
            for group, saved in zip(optimizer.param_groups, states[name], strict=True):
                group.update(saved)

    def frozen_own(self, freeze: Callable[[Any], bytes]) -> bytes:
        return freeze({name: value.state_dict() for name, value in self.own.items()}) if self.own else b""

    def load_own(self, states: Mapping[str, Any]) -> None:
        for name, value in self.own.items():
            value.load_state_dict(_state_of(name, states))

    def sample_untrained(self) -> dict[str, list[torch.Tensor]]:
        """By large object: a few of the values that no optimizer changes, such as a moving average's."""
        others = {name: pack(value.state_dict()).tensors for name, value in self._other_large.items()}
        return {name: sample(tensors) for name, tensors in (self._untrained | others).items()}

    def untrained_part(self, states: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
        """For `load_part`."""
        part = {name: states[name] for name in names}
        for name in part.keys() & self.modules.keys():
            weights = dict(self.modules[name].named_parameters(remove_duplicate=False))
            if any(id(weight) in self.trained for weight in weights.values()):
                untrained = {key for key, weight in weights.items() if id(weight) not in self.trained}
                part[name] = {key: value for key, value in part[name].items() if key in untrained}
        return part

    def load_part(self, part: Mapping[str, Any]) -> None:
        for name, state in part.items():
            if name in self.modules:
                self.modules[name].load_state_dict(state, strict=False)
            else:
                self._other_large[name].load_state_dict(copy.deepcopy(state))  # it may keep what it is given

    def _sort(self, name: str, value: Any, is_alike: bool) -> None:
        if value is None or isinstance(value, DataLoader):  # `batches` keeps a loader's place
            return
        if is_generator(value):
            self.generators.append(value)
        elif not all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"Progress({name}=...): a {type(value).__name__} has no state_dict() and load_state_dict(). Keep plain "
                "values in an object that has."
            )
        elif isinstance(value, torch.nn.Module) and next(value.parameters(), None) is not None:
            self.modules[name] = _without_wrappers(value)
        elif isinstance(value, Optimizer):
            self._wrapped_optimizers[name], self.optimizers[name] = value, _innermost(value)
        elif is_alike or isinstance(value, _SAME_ON_ALL_RANKS):
            self._alike[name] = value
        else:
            is_large = sum(tensor.nbytes for tensor in pack(value.state_dict()).tensors) > _SMALL_BYTES
            (self._other_large if is_large else self.own)[name] = value


def sample(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    flat = [local_part(tensor).flatten() for tensor in floats[:1] + floats[-1:]]
    return [values[:: len(values) // _SAMPLED + 1].clone() for values in flat]


def are_same(before: list[torch.Tensor], after: list[torch.Tensor]) -> bool:
    """By their bytes, since NaN equals nothing."""
    return [bytes(bytes_of(tensor)) for tensor in before] == [bytes(bytes_of(tensor)) for tensor in after]


def _state_of(name: str, states: Mapping[str, Any]) -> Any:
    if name not in states:
        raise ValueError(
            f"Progress({name}=...): the state to resume from has no such object. To start afresh, give the run "
            "another name."
        )
    return states[name]


def _weights_of(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


def _without_wrappers(module: torch.nn.Module) -> torch.nn.Module:
    if isinstance(module, DistributedDataParallel):
        return _without_wrappers(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else _without_wrappers(compiled)


def _differs_by_rank(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.distributed.optim")


def _innermost(optimizer: Optimizer) -> Optimizer:
    """Wrappers, such as Accelerate's, run no hooks."""
    inner = getattr(optimizer, "optim" if _differs_by_rank(optimizer) else "optimizer", None)
    is_wrapper = _differs_by_rank(optimizer) or type(optimizer).__module__.startswith("accelerate.")
    return _innermost(inner) if is_wrapper and isinstance(inner, Optimizer) else optimizer


def _by_weight_name(optimizer: Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    """An optimizer loads its state whatever its weights are called."""
    state = optimizer.state_dict()
    by_number = [names.get(id(weight)) for weight in _weights_of([optimizer])]
    if state.keys() != {"state", "param_groups"} or len(set(by_number) - {None}) < len(by_number):
        return state
    renamed = dict(enumerate(by_number))
    return {
        "state": {renamed.get(key, key): value for key, value in state["state"].items()},
        "param_groups": [
            group | {"params": [renamed[key] for key in group["params"]]} for group in state["param_groups"]
        ],
    }
