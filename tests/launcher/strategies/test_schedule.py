import pytest

from gacc.launcher.strategies.schedule import Constant, Cosine, Linear, Poly


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (Constant(), [1, 1, 1, 1, 1, 1]),
        (Constant(2), [0.5, 1, 1, 1, 1, 1]),
        (Linear(2, 0.2), [0.5, 1, 1, 0.8, 0.6, 0.4]),
        (Cosine(2, 0.2), [0.5, 1, 1, 0.88284, 0.6, 0.31716]),
        (Poly(2, 0.0, 2.0), [0.5, 1, 1, 0.5625, 0.25, 0.0625]),
        (Linear(10), [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
    ],
    ids=repr,
)
def test_the_rates_of_a_run_of_six_updates(schedule, rates):
    assert [schedule.rate(1.0, step, 6) for step in range(6)] == pytest.approx(rates, abs=1e-5)
