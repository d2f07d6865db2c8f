import math

import pytest

from gacc.launcher.report.plot import Series, plot


def drawn(*curves, width=22):
    series = [Series() for _ in curves]
    for each, points in zip(series, curves, strict=True):
        for step, value in points.items():
            each.add(step, value)
    return [line.plain for line in plot(series, "loss", width, 6, ascii_only=True)]


def test_a_branch_starts_later_on_the_same_axes_and_a_non_finite_value_leaves_a_gap():
    assert drawn({0: 6, 5: 1}, {6: 3, 7: 3, 8: math.nan, 10: 6}, {}) == [
        "loss by step",
        "     6.00 +A         B",
        "          | A",
        "          |  A",
        "          |   A  BB",
        "          |    A",
        "     1.00 +     A",
        "          ++---------+",
        "           0        10",
    ]


def test_curves_that_coincide_take_turns():
    assert drawn({0: 1, 10: 1}, {0: 1, 10: 1}, {4: 1})[1] == "     1.00 +ABABCABABAB"


def test_a_diverged_run_does_not_flatten_the_others():
    lines = drawn({0: 1, 10: 100}, {0: 1e5})
    assert lines[0].endswith("(log scale)") and sum("A" in line for line in lines) == 3


@pytest.mark.parametrize("values", [(0, -9.995e99), (1.0000001, 1.0000002), (5e-324, 1e299), (-1e299, 1e299), (0, 0)])
def test_extreme_values_fit_the_width(values):
    lines = drawn(dict(zip((10**9, 10**9 + 7), values, strict=True)), width=40)
    assert max(map(len, lines)) == 40 and lines[-1].split() == ["1000000000", "1000000007"]
