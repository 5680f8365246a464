"""Lays out one metric's plot."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from trainwire._run.view.curves import Curve, CurveBucket

# The drawing area, inside the template's view box.
LEFT, RIGHT, TOP, BOTTOM = 52, 344, 10, 150
_DOTS_UP_TO = 40
_LOGARITHMIC_FROM = 1000  # times the lowest value
_TIME_UNITS = ((86400, " d"), (3600, " h"), (60, " min"))

Scale = Callable[[float], float]
Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Axis:
    """What a curve's positions count: reports, or seconds."""

    first: int
    last: int
    restarts: Sequence[float]
    is_time: bool = False


@dataclass(frozen=True)
class Plot:
    name: str
    curve: Curve
    axis: Axis
    line: str  # SVG paths
    band: str
    dots: list[tuple[float, float, CurveBucket]]
    gaps: list[float]
    restarts: list[float]
    x_ticks: Ticks
    y_ticks: Ticks
    is_logarithmic: bool


def plot(name: str, curve: Curve, axis: Axis, beside: Sequence[Curve] = ()) -> Plot:
    """`beside`: the curves that are to be drawn on the same scale."""
    lowest, highest = min(one.low for one in (curve, *beside)), max(one.high for one in (curve, *beside))
    x = _linear(axis.first, axis.last, LEFT + 4, RIGHT - 4)
    # A counter that runs from 1 to a million is a straight line, and should look like one.
    is_logarithmic = 0 < lowest * _LOGARITHMIC_FROM <= highest and not (
        axis.is_time or all(map(_only_rises, (curve, *beside)))
    )
    low = 0 if axis.is_time else lowest  # or a steady use would look wild
    y, y_ticks = (_logarithmic_axis if is_logarithmic else _linear_axis)(low, highest)

    def middle(bucket: CurveBucket) -> float:
        return x((bucket.first + bucket.last) / 2)

    stretches = [list(run) for drawn, run in itertools.groupby(curve.buckets, lambda b: b.count > 0) if drawn]
    lines = [[(middle(bucket), y(bucket.total / bucket.count)) for bucket in run] for run in stretches]
    bands = [[(middle(b), y(b.high)) for b in run] + [(middle(b), y(b.low)) for b in run[::-1]] for run in stretches]
    dots = [
        (*point, bucket)
        for run, line in zip(stretches, lines, strict=True)
        if len(curve.buckets) <= _DOTS_UP_TO or len(run) == 1
        for bucket, point in zip(run, line, strict=True)
    ]
    return Plot(
        name,
        curve,
        axis,
        line=_path(lines),
        band=_path(bands) if any(bucket.count > 1 for bucket in curve.buckets) else "",
        dots=dots,
        gaps=[middle(bucket) for bucket in curve.buckets if bucket.non_finite],
        restarts=[x(min(at, axis.last)) for at in axis.restarts],
        x_ticks=[(x(at), label) for at, label in _positions(axis)],
        y_ticks=y_ticks,
        is_logarithmic=is_logarithmic,
    )


def _positions(axis: Axis) -> Ticks:
    size, unit = 1, ""
    if axis.is_time:
        size, unit = next((found for found in _TIME_UNITS if axis.last >= 3 * found[0]), (1, " s"))
    numbers = _round_numbers(axis.first / size, axis.last / size, least_step=1)
    return [(at * size, _label(at, step) + unit) for at, step in numbers]


def _only_rises(curve: Curve) -> bool:
    return all(before.high <= after.low for before, after in itertools.pairwise(curve.buckets))


def _linear(low: float, high: float, start: float, end: float) -> Scale:
    if high <= low:
        return lambda _: (start + end) / 2
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _linear_axis(low: float, high: float) -> tuple[Scale, Ticks]:
    if high - low <= max(abs(high) * 1e-6, 1e-290):  # flat but for rounding, or with no finite value at all
        flat = _linear(0, 0, BOTTOM, TOP)
        return flat, [(flat(low), f"{low:.4g}")] if math.isfinite(low) else []
    margin = (high - low) / 20
    low, high = low - margin, high + margin
    scale = _linear(low, high, BOTTOM, TOP)
    return scale, [(scale(at), _label(at, step)) for at, step in _round_numbers(low, high)]


def _logarithmic_axis(low: float, high: float) -> tuple[Scale, Ticks]:
    low, high = math.log10(low) - 0.1, math.log10(high) + 0.1
    scale = _linear(low, high, BOTTOM, TOP)
    ticks = [(scale(at), f"{10.0**at:g}") for at, _ in _round_numbers(low, high, least_step=1)]
    return lambda value: scale(math.log10(value)), ticks


def _round_numbers(low: float, high: float, least_step: float = 0) -> list[tuple[float, float]]:
    """Up to six, each with the step between them."""
    rough = max((high - low) / 5.5, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [(number * step, step) for number in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label(value: float, step: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if unit <= abs(value) < unit * 1000 and step >= unit / 100:
            return f"{value / unit:.6g}{suffix}"
    return f"{value:.8g}"


def _path(shapes: Iterable[list[tuple[float, float]]]) -> str:
    return "".join("M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in points) for points in shapes)
