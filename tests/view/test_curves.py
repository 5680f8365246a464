import math
import re

from hypothesis import example, given, settings
from hypothesis import strategies as st

from trainwire._run.view.curves import Curve, Curves
from trainwire._run.view.events import MetricsReported
from trainwire._run.view.page.plots import BOTTOM, TOP, Axis, plot


def test_a_long_curve_stays_small_and_keeps_its_one_spike_and_its_one_nan():
    curve = Curve()
    for position in range(1, 100_001):
        curve.add(position, {31_337: 9.0, 77_777: math.nan}.get(position, 1.0))
    assert 200 <= len(curve.buckets) <= 400
    assert sum(bucket.count for bucket in curve.buckets) == 99_999
    (spike,), (gap,) = [b for b in curve.buckets if b.high == 9], [b for b in curve.buckets if b.non_finite]
    assert spike.first <= 31_337 <= spike.last < gap.first <= 77_777 <= gap.last


@settings(max_examples=150)
@given(st.lists(st.floats() | st.integers() | st.booleans(), min_size=1, max_size=6))
@example([1e289, 5e-324, 1.0])
def test_any_numbers_are_drawn_inside_the_plot(values):
    curves = Curves()
    for number, value in enumerate(values):
        curves.report(MetricsReported(0, 0, number, {"x": [value]}))
    drawn = plot("x", curves.by_name["x"], Axis(1, curves.reports, []))
    heights = [*map(float, re.findall(r",([^ M]+)", drawn.line)), *(y for y, _ in drawn.y_ticks)]
    assert all(TOP - 0.1 <= y <= BOTTOM + 0.1 for y in heights)
    assert len(drawn.dots) + len(drawn.gaps) == len(values)
    assert len({label for _, label in drawn.y_ticks}) == len(drawn.y_ticks)
