"""The scores equal those of scikit-learn and SciPy."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from gacc.recipes.objectives import metrics
from tests.recipes.classify.rows import their_scores

pytest.importorskip("sklearn")
pytestmark = pytest.mark.filterwarnings("ignore")  # They warn of constant columns.


def assert_as_theirs(objective, both):
    ours = getattr(metrics, objective)(*map(torch.from_numpy, both))
    assert ours == pytest.approx(their_scores(objective, *both), abs=1e-12, nan_ok=True)


@given(arrays("int64", st.tuples(st.just(2), st.integers(1, 30)), elements=st.sampled_from([0, 1, 2, 7])))
def test_one_label(both):
    assert_as_theirs("single_label", both)


@given(arrays(bool, st.tuples(st.just(2), st.integers(1, 12), st.integers(2, 5))))
def test_several_labels(both):
    assert_as_theirs("multi_label", both)


@given(arrays("float32", st.tuples(st.just(2), st.integers(2, 30)), elements=st.integers(-40, 40).map(lambda n: n / 8)))
def test_numbers_with_ties(both):
    assert_as_theirs("regression", both)


@pytest.mark.parametrize("predictions", [[0.1, 0.1, 0.1], [1.0, math.nan, 2.0], [1.0]])
def test_a_correlation_that_does_not_exist_is_nan(predictions):
    scores = metrics.regression(torch.tensor(predictions), torch.arange(len(predictions)))
    assert math.isnan(scores["pearson"]) and math.isnan(scores["spearman"])
