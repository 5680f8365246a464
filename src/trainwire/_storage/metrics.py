"""Metric values as plain data, so that reading them needs no framework."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

_NON_FINITE = "$float"
_INT_RANGE = range(-(2**63), 2**64)


def to_plain(value: Any) -> Any:
    kind = type(value)
    if kind is float or kind is str or kind is bool or value is None:
        return value
    if isinstance(value, int):
        return int(value) if int(value) in _INT_RANGE else str(value)
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_plain(item) for item in value]
    if isinstance(value, float):
        return float(value)
    if hasattr(value, "tolist") and type(listed := value.tolist()) is not kind:  # tensors, and NumPy's types
        return to_plain(listed)
    if hasattr(value, "numpy"):  # TensorFlow's tensors and variables
        return to_plain(value.numpy())
    return str(value)


def to_json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity, and a diverged loss is just what a user needs to see."""
    if isinstance(value, float):
        return value if math.isfinite(value) else {_NON_FINITE: str(value)}
    if isinstance(value, dict):
        return {key: to_json_safe(item) for key, item in value.items()}
    return [to_json_safe(item) for item in value] if isinstance(value, list) else value


def from_json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        if len(value) == 1 and value.get(_NON_FINITE) in ("nan", "inf", "-inf"):
            return float(value[_NON_FINITE])
        return {key: from_json_safe(item) for key, item in value.items()}
    return [from_json_safe(item) for item in value] if isinstance(value, list) else value
