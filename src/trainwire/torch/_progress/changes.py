"""Finds the plain values that the script has changed since the state to resume from was made.

A value in the state does not tell: training moves some, such as a scheduled rate. So each state also holds what the
script gave when it started, as text, and that is compared with what it gives now.
"""

from __future__ import annotations

import copy
import math
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch

from trainwire._background import Notify
from trainwire.torch._progress.objects import Objects

Values = dict[str, Any]  # by a name such as "optimizer[0].lr"

_SHAPE_THE_RATE = (".initial_lr", ".max_lr", ".min_lr")
_NAMED = 4
_CLOCK_S = 3600


class Changes:
    """Make it before anything is loaded. `fixed` has what the place in the data depends on."""

    def __init__(self, objects: Objects, fixed: Mapping[str, object], refuse: Notify, tell: Notify) -> None:
        self._objects = objects
        self._refuse = refuse
        self._tell = tell
        settings, others = objects.given_states()
        self._settings = _values(settings, with_tensors=True)
        self._values = self._settings | {name: one for name, one in _values(others).items() if not _is_time(one)}
        self._fixed = {name: str(value) for name, value in fixed.items()}
        self._fixed |= {f"the class of {name}": kind for name, kind in objects.classes.items()}
        self.given = _texts(self._values) | self._fixed
        self.edits: dict[str, tuple[str, str]] = {}  # made between `Progress()` and the first loop: from what, to what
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
        return {name: self._values[name] for name in changed}

    def note_loaded(self) -> None:
        self._loaded = _texts(self._small_values())

    def in_edits(self, may_overrule: bool) -> Values:
        """What the script has set since `note_loaded`, but for what it set at an earlier start too.

        `may_overrule`: a setting counts even if training has moved it.
        """
        values, loaded, changed = self._small_values(), self._loaded, []
        now = _texts(values)
        edited = [name for name in now if loaded.get(name, now[name]) != now[name] and not _is_time(values[name])]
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


def _is_time(value: object) -> bool:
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
