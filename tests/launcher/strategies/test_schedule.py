import pytest
import torch

from gacc.launcher.strategies.schedule import Constant, Cosine, Linear, Poly, Wsd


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


@pytest.mark.parametrize("decay", [0, 1, 6, 17])
def test_wsd_holds_and_decays_as_in_transformers(decay):
    optimization = pytest.importorskip("transformers.optimization")
    optimizer = torch.optim.SGD([torch.zeros(1)], 2.0)
    theirs = optimization.get_wsd_schedule(optimizer, 3, decay, 20, decay_type="linear", min_lr_ratio=0.1)
    rates = [Wsd(3, 0.2, decay).rate(2.0, step, 20) for step in range(20)]
    assert rates[:3] == pytest.approx([2 / 3, 4 / 3, 2])
    assert rates[3:] == pytest.approx([2.0 * theirs.lr_lambdas[0](step) for step in range(3, 20)])


def test_wsd_decays_over_a_fifth_by_default_and_never_in_the_warm_up():
    assert [Wsd().rate(1.0, step, 20) for step in range(15, 20)] == [1, 1, 0.75, 0.5, 0.25]
    assert [Wsd(warmup_steps=8).rate(1.0, step, 5) for step in range(5)] == [n / 8 for n in range(1, 6)]
