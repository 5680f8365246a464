"""Metric values as plain data, so that reading them needs no framework."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

NON_FINITE = "$float"
_NUMBERS = frozenset((float, int, bool))
_INT_RANGE = range(-(2**63), 2**64)


def to_plain(value: Any) -> Any:
    kind = type(value)
    if kind is float or kind is bool or value is None:
        return value
    if kind is str:
        return valid_text(value)
    if kind is dict:  # before the slower checks, since every report is one
        return {valid_text(str(key)): to_plain(item) for key, item in value.items()}
    if isinstance(value, int):
        return int(value) if int(value) in _INT_RANGE else str(value)
    if isinstance(value, Mapping):
        return to_plain(dict(value))
    if isinstance(value, (list, tuple)):
        return [to_plain(item) for item in value]
    if isinstance(value, float):
        return float(value)
    if hasattr(value, "tolist") and type(listed := value.tolist()) is not kind:  # tensors, and NumPy's types
        return to_plain(listed)
    if hasattr(value, "numpy"):  # TensorFlow's tensors and variables
        return to_plain(value.numpy())
    if hasattr(value, "as_integer_ratio"):  # Decimal, Fraction and NumPy's longdouble
        return float(value)
    return valid_text(str(value))


def valid_text(text: str) -> str:
    """A file name that is not UTF-8 holds surrogates, which cannot be sent."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def flatten(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested names are joined by a slash, and a tensor of one element counts as that element."""
    for name, value in metrics.items():
        while type(value) is list and len(value) == 1:
            value = value[0]
        if type(value) is dict:
            yield from flatten(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def numbers_in(metrics: Mapping[str, Any]) -> Mapping[str, float]:
    """What can be plotted."""
    if _NUMBERS.issuperset(map(type, metrics.values())):
        return metrics
    return {name: value for name, value in flatten(metrics) if type(value) in _NUMBERS}


def to_json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity, and a diverged loss is just what a user needs to see."""
    if isinstance(value, float):
        return value if math.isfinite(value) else {NON_FINITE: str(value)}
    if isinstance(value, dict):
        return {key: to_json_safe(item) for key, item in value.items()}
    return [to_json_safe(item) for item in value] if isinstance(value, (list, tuple)) else value


def from_json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        if len(value) == 1 and value.get(NON_FINITE) in ("nan", "inf", "-inf"):
            return float(value[NON_FINITE])
        return {key: from_json_safe(item) for key, item in value.items()}
    return [from_json_safe(item) for item in value] if isinstance(value, list) else value
