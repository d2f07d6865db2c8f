import numpy as np
import pytest

from gacc.recipes.objectives.masking import mask

MASK, ORDINARY = 4, np.arange(1000, 1020, 2)


def sequences(count, length):
    return np.random.default_rng(0).integers(5, 1000, (count, length), dtype=np.int32)


@pytest.mark.parametrize(("length", "count"), [(3, 1), (5, 1), (128, 19), (512, 76)])
def test_fifteen_percent_and_at_least_one_between_cls_and_sep(length, count):
    rows = sequences(20, length)
    masked = mask(rows, range(20), MASK, ORDINARY)
    assert all(len(set(row)) == count for row in masked.positions)
    assert masked.positions.min() >= 1 and masked.positions.max() <= length - 2
    np.put_along_axis(masked.tokens, masked.positions, masked.labels, axis=1)
    np.testing.assert_array_equal(masked.tokens, sequences(20, length))
    np.testing.assert_array_equal(rows, masked.tokens)


def test_eighty_ten_ten_at_uniform_positions():
    masked = mask(sequences(4000, 102), range(4000), MASK, ORDINARY)
    shown = np.take_along_axis(masked.tokens, masked.positions, axis=1)
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == masked.labels).mean() == pytest.approx(0.1, abs=0.01)
    assert set(shown[(shown != MASK) & (shown != masked.labels)]) == set(ORDINARY)
    np.testing.assert_allclose(np.bincount(masked.positions.ravel())[1:] / 4000, 0.15, atol=0.025)


def test_a_mask_depends_on_the_seed_and_not_on_the_batch():
    rows, seeds = sequences(1, 64).repeat(3, axis=0), [0, 2**63, 2**64 - 1]
    together = mask(rows, seeds, MASK, ORDINARY)
    for index, seed in enumerate(seeds):
        for whole, alone in zip(together, mask(rows[:1], [seed], MASK, ORDINARY), strict=True):
            np.testing.assert_array_equal(whole[index], alone[0])
    assert len(np.unique(together.positions, axis=0)) == 3
