"""The script's objects: how each is kept, and which of their values the script has changed since."""

from __future__ import annotations

import copy
import math
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader

from trainwire._background import Notify
from trainwire.torch._progress.serialization import Meshes, bytes_of, is_sharded, local_part, pack
from trainwire.torch._randomness import is_generator

LOOP_NUMBERS = "the loop's numbers"  # which no argument can be called
_SMALL_BYTES = 1 << 18
_SAMPLED = 32
_SAME_ON_ALL_RANKS = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau, torch.amp.GradScaler)

Values = dict[str, Any]  # by a name such as "optimizer[0].lr"

_SHAPE_THE_RATE = (".initial_lr", ".max_lr", ".min_lr")
_NAMED = 4
_CLOCK_S = 3600


class StatefulObjects:
    """Sorted by how they change. Large ones are read only when they are saved, and small ones before each step."""

    def __init__(self, given: Mapping[str, Any], alike: Collection[str] = ()) -> None:
        """`alike` names small objects that all ranks have alike, whatever their classes."""
        self.generators: list[object] = []
        self.modules: dict[str, torch.nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.own: dict[str, Any] = {}
        self.loop_numbers: Callable[[], dict[str, Any]] = dict
        self._wrapped_optimizers: dict[str, Optimizer] = {}
        self._alike: dict[str, Any] = {}
        self._other_large: dict[str, Any] = {}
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

    def are_finite(self) -> bool:
        """Whether no trained weight holds a NaN. An infinity may be meant, and soon becomes one if it is not."""
        weights = [local_part(weight) for weight in self.trained.values() if weight.is_floating_point()]
        largest = [weight.amax().float() for weight in weights if weight.numel()]  # NaN if any value is
        return not largest or not torch.stack([one.to(largest[0].device) for one in largest]).isnan().any()

    def given_states(self, with_large: bool = True) -> tuple[dict[str, Any], dict[str, Any]]:
        """Where the script's own values are: the settings, and the states of its other objects."""
        others = self.own | (self._other_large if with_large else {})
        return self.settings(), {name: value.state_dict() for name, value in others.items()}

    def other_large(self, states: Mapping[str, Any]) -> dict[str, Any]:
        return {name: state for name, state in states.items() if name in self._other_large}

    def large(self) -> dict[str, Any]:
        """The objects' own tensors, under the names that `torch.distributed.checkpoint.state_dict` gives them."""
        modules = {name: module.state_dict() for name, module in self.modules.items()}  # FSDP2 first shards again
        others = {name: value.state_dict() for name, value in self._other_large.items()}
        return modules | self._optimizer_states() | others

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
        states = {name: value.state_dict() for name, value in self.own.items()}
        if numbers := self.loop_numbers():
            states[LOOP_NUMBERS] = numbers
        return freeze(states) if states else b""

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

    def _optimizer_states(self) -> dict[str, Any]:
        names = {id(weight): name for module in self.modules.values() for name, weight in module.named_parameters()}
        return {name: _by_weight_name(optimizer, names) for name, optimizer in self.optimizers.items()}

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


class ValueChanges:
    """Finds the plain values that the script has changed since the state to resume from was made.

    A value in the state does not tell: training moves some, such as a scheduled rate. So each state also holds what the
    script gave when it started, as text, and that is compared with what it gives now.
    """

    def __init__(self, objects: StatefulObjects, fixed: Mapping[str, object], refuse: Notify, tell: Notify) -> None:
        """Make it before anything is loaded. `fixed` has what the place in the data depends on."""
        self._objects = objects
        self._refuse = refuse
        self._tell = tell
        settings, others = objects.given_states()
        self._settings = _values(settings, with_tensors=True)
        self._values = self._settings | {name: one for name, one in _values(others).items() if not is_time(one)}
        self._fixed = {name: str(value) for name, value in fixed.items()}
        self._fixed |= {f"the class of {name}": kind for name, kind in objects.classes.items()}
        self.given = _texts(self._values) | self._fixed
        self.edits: dict[str, tuple[str, str]] = {}  # made between `Progress()` and the first loop: from what, to what
        self.changed_settings = ""  # in words, those that `in_arguments` has found
        self._given_before: dict[str, str] = {}
        self._loaded: dict[str, str] = {}

    def in_arguments(self, before: dict[str, str] | None, states: Mapping[str, Any], only_settings: bool) -> Values:
        """The values that take the place of those in `states`. `before` is what was given for these."""
        saved = _texts(_values(states, with_tensors=True))
        if before is None:
            self._tell_differences(saved)
            return {}
        self._given_before, given = before, self.given
        names = self._settings if only_settings else self._values
        names_in_all = [name for name in names if name in before and name in saved]
        changed = [name for name in names_in_all if given[name] not in (before[name], saved[name])]
        has_moved = {name for name in before.keys() & saved.keys() if before[name] != saved[name]}
        is_scheduled = any(name.endswith(".lr") for name in has_moved & self._settings.keys())
        unclear = [name for name in changed if name in has_moved or (is_scheduled and self._shapes_rate(name))]
        if any(name.endswith(".last_epoch") and before.get(name) != given[name] for name in self._settings):
            changed, unclear = [name for name in changed if name not in unclear], []  # it has loaded an older state
        fixed = [name for name in self._fixed if before.get(name, given[name]) != given[name]]
        dropped = [name for name in before if name.startswith("the class of ") and name not in given]
        if unclear or fixed or dropped:
            reason = "the state depends on it" if fixed or dropped else "training has gone on from the old value"
            self._refuse(f"the script has changed {_listed(fixed + dropped + unclear, before, given)}, and {reason}")
            return {}
        if changed:
            self._tell(f"Progress goes on with what the script has changed: {_listed(changed, before, given)}")
        self.changed_settings = _listed([name for name in changed if name in self._settings], before, given)
        return {name: self._values[name] for name in changed}

    def note_loaded(self) -> None:
        self._loaded = _texts(self._small_values())

    def in_edits(self, may_overrule: bool) -> Values:
        """What the script has set since `note_loaded`, but for what it set at an earlier start too.

        `may_overrule`: a setting counts even if training has moved it.
        """
        values, loaded, changed = self._small_values(), self._loaded, []
        now = _texts(values)
        edited = [name for name in now if loaded.get(name, now[name]) != now[name] and not is_time(values[name])]
        if any(name.endswith(".last_epoch") for name in edited):  # it has stepped a scheduler, as at every start
            return {}
        for name in edited:
            earlier = self.edits.get(name) or (self._given_before.get(name, ""),) * 2
            if not _is_same_edit(earlier, (loaded[name], now[name])):
                if loaded[name] == earlier[1] or (may_overrule and name in self._settings):
                    changed.append(name)
                if name in changed or not self._given_before:
                    self.edits[name] = (loaded[name], now[name])
        if changed and self._given_before:
            self._tell(f"Progress goes on with what the script has set: {_listed(changed, loaded, now)}")
        return {name: values[name] for name in changed}

    def _small_values(self) -> Values:
        settings, others = self._objects.given_states(with_large=False)
        return _values(settings, with_tensors=True) | _values(others)

    def _shapes_rate(self, name: str) -> bool:
        return name.endswith(_SHAPE_THE_RATE) or name.startswith(tuple(f"{one}." for one in self._objects.schedules))

    def _tell_differences(self, saved: Mapping[str, str]) -> None:
        """For a checkpoint of format 1, which does not say what was given."""
        names = [name for name in self._settings if saved.get(name, self.given[name]) != self.given[name]]
        if names:
            self._tell(
                "the checkpoint is too old to tell what the script has changed, so Progress sets "
                f"{_listed(names, self.given, saved, most=12)}. To overrule a value, set it after making the Progress."
            )


def with_values(states: Mapping[str, Any], values: Values) -> dict[str, Any]:
    """A copy of `states` that has these values."""

    def rebuilt(name: str, state: Any) -> Any:
        if name in values:
            return values[name]
        if not any(other.startswith((f"{name}.", f"{name}[")) for other in values):
            return state
        parts = {key: rebuilt(part_name, part) for part_name, key, part in _parts(name, state)}
        if not isinstance(state, Mapping):
            return type(state)(parts.values()) if type(state) in (list, tuple) else state
        same_kind: Any = copy.copy(state)
        same_kind.update(parts)
        return same_kind

    return {name: rebuilt(name, state) for name, state in states.items()}


def _parts(name: str, state: Any) -> Iterator[tuple[str, Any, Any]]:
    """Nothing for what is compared as a whole, such as a list of rates."""
    if isinstance(state, Mapping) and all(isinstance(key, str) for key in state):
        yield from ((f"{name}.{key}", key, part) for key, part in state.items())
    elif type(state) in (list, tuple) and any(isinstance(part, Mapping) for part in state):
        yield from ((f"{name}[{index}]", index, part) for index, part in enumerate(state))


def _values(states: Mapping[str, Any], with_tensors: bool = False) -> Values:
    """`with_tensors`: one that holds a single number counts as that, as a rate may be."""
    found: Values = {}
    for name, state in states.items():
        if parts := {part_name: part for part_name, _, part in _parts(name, state)}:
            found |= _values(parts, with_tensors)
        elif _is_plain(state, with_tensors):
            found[name] = copy.deepcopy(state)
    return found


def _is_plain(value: Any, with_tensors: bool) -> bool:
    if isinstance(value, list | tuple | Mapping):
        items = value.items() if isinstance(value, Mapping) else value
        return all(_is_plain(item, with_tensors) for item in items)
    if type(value) is torch.Tensor:
        return with_tensors and value.numel() == 1 and value.is_leaf
    return value is None or isinstance(value, int | float | str | numpy.number)


def _texts(values: Values) -> dict[str, str]:
    """Each state holds them, so a long one is cut, and told from others by a digest."""
    texts = {name: _text(value) for name, value in values.items()}
    long = {name: text for name, text in texts.items() if len(text) > 100}
    return texts | {name: f"{text[:40]}... ({zlib.crc32(text.encode()):08x})" for name, text in long.items()}


def _text(value: Any) -> str:
    """The same for equal values, whatever their types."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{_text(key)}: {_text(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_text, value)) + "]"
    if isinstance(value, torch.Tensor | numpy.number):
        value = value.item()
    return repr(value).removesuffix(".0")


def is_time(value: object) -> bool:
    """A reading of a clock differs at each start, though nobody has changed it."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    clocks: list[Callable[[], float]] = [time.time]
    if isinstance(value, float) and len(repr(value)) > 10:  # with more digits than anyone types
        clocks += [time.monotonic, time.perf_counter]
    return any(max(1, clock() - _CLOCK_S) < value <= clock() for clock in clocks)


def _is_same_edit(earlier: tuple[str, ...], now: tuple[str, str]) -> bool:
    """It may give the same value, or multiply by the same factor, or add the same amount."""
    if earlier[1] == now[1]:
        return True
    try:
        old, old_result, new, new_result = map(float, (*earlier, *now))
    except ValueError:
        return False
    is_scaled_alike = bool(old and new) and math.isclose(old_result / old, new_result / new)
    return is_scaled_alike or math.isclose(old_result - old, new_result - new)


def _listed(names: list[str], before: Mapping[str, str], after: Mapping[str, str], most: int = _NAMED) -> str:
    names = sorted(names, key=lambda name: "._" in name)  # private ones follow from the others
    phrases = [f"{name} from {before[name]} to {after.get(name, 'none')}" for name in names[:most]]
    return ", ".join(phrases) + (f" and {len(names) - most} more" if len(names) > most else "")
