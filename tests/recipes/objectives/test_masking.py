from types import SimpleNamespace

import numpy as np
import pytest

from gacc.recipes.objectives import masked as objective

MASK, ORDINARY = 4, np.arange(1000, 1020, 2)


def mask(*arguments):
    return SimpleNamespace(**{name: x.numpy() for name, x in objective.mask(*arguments).items()})


def sequences(count, length):
    return np.random.default_rng(0).integers(5, 1000, (count, length), dtype=np.int32)


@pytest.mark.parametrize(("length", "count"), [(3, 1), (5, 1), (128, 19), (512, 76)])
def test_fifteen_percent_and_at_least_one_between_cls_and_sep(length, count):
    rows = sequences(20, length)
    masked = mask(rows, range(20), MASK, ORDINARY)
    assert all(len(set(row)) == count for row in masked.predict_indices)
    assert masked.predict_indices.min() >= 1 and masked.predict_indices.max() <= length - 2
    np.put_along_axis(masked.tokens, masked.predict_indices, masked.labels, axis=1)
    np.testing.assert_array_equal(masked.tokens, sequences(20, length))
    np.testing.assert_array_equal(rows, masked.tokens)


def test_eighty_ten_ten_at_uniform_positions():
    masked = mask(sequences(4000, 102), range(4000), MASK, ORDINARY)
    shown = np.take_along_axis(masked.tokens, masked.predict_indices, axis=1)
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == masked.labels).mean() == pytest.approx(0.1, abs=0.01)
    assert set(shown[(shown != MASK) & (shown != masked.labels)]) == set(ORDINARY)
    np.testing.assert_allclose(np.bincount(masked.predict_indices.ravel())[1:] / 4000, 0.15, atol=0.025)


def test_a_mask_depends_on_the_seed_and_not_on_the_batch():
    rows, seeds = sequences(1, 64).repeat(3, axis=0), [0, 2**63, 2**64 - 1]
    together = mask(rows, seeds, MASK, ORDINARY)
    for index, seed in enumerate(seeds):
        for name, alone in vars(mask(rows[:1], [seed], MASK, ORDINARY)).items():
            np.testing.assert_array_equal(vars(together)[name][index], alone[0])
    assert len(np.unique(together.predict_indices, axis=0)) == 3
