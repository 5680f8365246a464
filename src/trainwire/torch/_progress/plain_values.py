"""Finds the plain values that training has changed among variables or attributes, such as a best score."""

from __future__ import annotations

import copy
import ctypes
import sys
from collections import deque
from collections.abc import Mapping
from types import FrameType
from typing import Any

import numpy
import torch

from trainwire.torch._progress.objects import is_time

_NUMBERS = (bool, int, float, numpy.number, numpy.bool_)
_MOST_ITEMS = 1000  # a container that has more before training is data
_LARGE_BYTES = 1 << 16
_DEPTH = 6
_ABSENT = object()


class ChangedAttributes:
    """Those that training leaves alone stay the script's, so it may change a patience or a path when it resumes."""

    def __init__(self, owner: object, left_out: tuple[str, ...] = ()) -> None:
        """Make it as training begins."""
        self._owner = owner
        self._changed: set[str] = set()
        values = vars(owner)
        self._left_out = {*left_out, *(name for name, value in values.items() if not _is_small(value))}
        self._before = {name: _copy(value) for name, value in values.items() if name not in self._left_out}

    def state_dict(self) -> dict[str, Any]:
        values = vars(self._owner)
        for name in values.keys() - self._left_out - self._changed:
            if not _is_same(self._before.get(name, _ABSENT), values[name]):
                self._changed.add(name)
        kept = {name: values[name] for name in self._changed if name in values}
        return {name: value for name, value in kept.items() if is_plain(value) and not is_time(value)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._changed.update(state)
        for name, value in state.items():
            _put(vars(self._owner), name, value)


class LoopNumbers:
    """The numbers among the variables of the functions that run a `Progress`'s loops."""

    def __init__(self) -> None:
        self._frames: dict[str, tuple[FrameType, dict[str, Any]]] = {}  # with its numbers as its first loop began
        self._loaded: dict[str, dict[str, Any]] = {}

    def enter(self, frame: FrameType | None) -> None:
        """A loop begins in that frame."""
        if frame and self._frames.get(name := frame.f_code.co_name, (None,))[0] is not frame:
            values = dict(frame.f_locals)
            self._frames[name] = frame, {key: one for key, one in values.items() if one is None or _is_number(one)}
            self._put_back(name)

    def leave(self) -> None:
        """Or the frames would keep the script's objects alive."""
        self._frames = {}

    def state_dict(self) -> dict[str, dict[str, Any]]:
        return {name: changed for name in self._frames if (changed := self._changed_in(name))}

    def load_state_dict(self, state: dict[str, dict[str, Any]], is_last: bool) -> None:
        self._loaded = state
        for name in self._frames:
            self._put_back(name)
        if is_last:
            self._loaded = {}

    def _changed_in(self, name: str) -> dict[str, Any]:
        frame, before = self._frames[name]
        values, changed = frame.f_locals, {}
        for key in before.keys() & values.keys():
            if (value := values[key]) is before[key]:
                continue
            if type(value) is torch.Tensor and value.ndim == 0:
                changed[key] = value.detach()
            elif _is_number(value) and not is_time(value):
                changed[key] = value
        return changed

    def _put_back(self, name: str) -> None:
        frame, before = self._frames[name]
        if numbers := {key: value for key, value in self._loaded.get(name, {}).items() if key in before}:
            frame.f_locals.update(numbers)
            if sys.version_info < (3, 13):  # there, a function's `f_locals` is a copy
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def is_plain(value: Any, depth: int = _DEPTH) -> bool:
    if value is None or isinstance(value, (str, *_NUMBERS)) or type(value) is torch.Tensor:
        return True
    if isinstance(value, numpy.ndarray):
        return not value.dtype.hasobject
    if depth and isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        return all(is_plain(item, depth - 1) for pair in value.items() for item in pair)
    return bool(depth) and type(value) in (list, tuple, set, deque) and all(is_plain(one, depth - 1) for one in value)


def _is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS)


def _is_small(value: Any, depth: int = _DEPTH) -> bool:
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return is_plain(value) and value.nbytes <= _LARGE_BYTES
    if isinstance(value, dict | list | tuple | set | deque):
        items = value.values() if isinstance(value, dict) else value
        is_few = bool(depth) and len(value) <= _MOST_ITEMS
        return is_few and all(_is_small(item, depth - 1) for item in items) and is_plain(value)
    return is_plain(value)


def _copy(value: Any) -> Any:
    """Comparing a tensor's values would wait for its device."""
    if isinstance(value, torch.Tensor):
        return value, 0 if value.is_inference() else value._version
    return copy.deepcopy(value, {}) if _holds_no_tensor(value) else _ABSENT


def _holds_no_tensor(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set | deque):
        return all(map(_holds_no_tensor, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, torch.Tensor)


def _is_same(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if isinstance(now, torch.Tensor):
        return type(before) is tuple and len(before) == 2 and before[0] is now and before[1] == _copy(now)[1]
    if type(before) is not type(now) or not is_plain(now) or not _holds_no_tensor(now):
        return False
    try:
        return bool(numpy.array_equal(before, now) if isinstance(now, numpy.ndarray) else before == now)
    except ValueError:  # a container holds an array
        return False


def _put(values: dict[str, Any], name: str, value: Any) -> None:
    """Into the container that is there, since the script may hold that too."""
    present: Any = values.get(name)
    is_alike = type(present) is type(value)
    if is_alike and isinstance(present, list | deque):
        present.clear()
        present.extend(value)
    elif is_alike and isinstance(present, dict | set):
        present.clear()
        present.update(value)
    else:
        values[name] = value
