"""Dealing by length changes only where a sample runs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gacc.launcher.assembly.loaders import make_loader
from gacc.launcher.data import order
from gacc.launcher.errors import InputError
from gacc.launcher.strategies.accumulation import EvenSplit, checked_deal
from tests.ranks import configure

LENGTHS = st.lists(st.integers(0, 60), min_size=1, max_size=40)


@given(
    LENGTHS,
    st.integers(1, 5),
    st.just("auto") | st.integers(1, 4),
    st.integers(1, 9),
    st.none() | st.integers(1, 99),
    st.booleans(),
)
def test_a_deal_has_each_sample_once_and_keeps_the_limits(lengths, ranks, steps, most, tokens, padded):
    strategy = EvenSplit(steps, most, micro_tokens=tokens)
    deal = checked_deal(strategy, lengths, padded, ranks)
    assert len({len(row) for row in deal}) == 1 and any(row[-1] for row in deal)
    for part in ([lengths[place] for place in part] for row in deal for part in row if len(part) > 1):
        assert tokens is None or (max(part) * len(part) if padded else sum(part)) <= tokens
        assert steps != "auto" or len(part) <= most
    assert tokens or len(deal[0]) <= len(strategy.split(len(lengths), ranks)[0])


@given(LENGTHS, st.integers(1, 5))
def test_ranks_differ_by_at_most_one_sample(lengths, ranks):
    deal = checked_deal(EvenSplit(micro_batch=64), lengths, False, ranks)
    loads = [sum(lengths[place] for part in row for place in part) for row in deal]
    assert max(loads) - min(loads) <= max(lengths)


def test_padded_samples_go_with_those_of_like_length():
    assert checked_deal(EvenSplit(2), [9, 1, 8, 2], True, 1) == [[[0, 2], [1, 3]]]
    assert checked_deal(EvenSplit(2), [9, 1, 8, 2], False, 1) == [[[0, 1], [2, 3]]]


class Measured:
    def length(self, sample):
        return sample

    def collate(self, samples, seeds):
        return {"pairs": torch.tensor([samples, seeds]).T}

    def count(self, batch):
        return len(batch["pairs"])


class OwnSizes(EvenSplit):
    def split(self, samples, ranks):
        return [[1, samples - 1]]


def update(task, strategy, ranks=1, **keys):
    loaders = [make_loader(configure(keys), task, range(20), strategy, 9, rank, ranks) for rank in range(ranks)]
    return [each.batch["pairs"].tolist() for loader in loaders for each in loader[7, 9] if each.batch]


def test_an_update_is_the_same_samples_and_seeds_however_it_is_dealt():
    (whole,) = update(Measured(), EvenSplit())
    dealt = update(Measured(), EvenSplit(micro_tokens=25), 3)
    assert sorted(pair for part in dealt for pair in part) == whole
    assert len(dealt) > 3 and all(sum(length for length, _ in part) <= 25 for part in dealt)


def test_without_lengths_a_rank_draws_only_its_own_samples(monkeypatch):
    draw, spans = order.draw, []
    monkeypatch.setattr(order, "draw", lambda *args: spans.append(args[-2:]) or draw(*args))
    unmeasured = type("Task", (Measured,), {"length": None})()
    make_loader(configure({}), unmeasured, range(20), EvenSplit(2), 400, 3, 100)[400, 400]
    assert spans == [(412, 2), (414, 2)]


def test_a_strategy_with_its_own_split_keeps_its_sizes():
    assert list(map(len, update(Measured(), OwnSizes()))) == [1, 8]


def test_micro_tokens_is_refused_where_it_could_have_no_effect():
    unmeasured = type("Task", (Measured,), {"length": lambda self: 3})()
    assert len(update(unmeasured, EvenSplit())) == 1
    for task, strategy, words in (unmeasured, EvenSplit(), "no `length"), (Measured(), OwnSizes(), "no `deal`"):
        with pytest.raises(InputError, match=f"micro_tokens is set, and .* has {words}"):
            update(task, strategy, **{"accumulation.micro_tokens": 9})


def test_a_strategy_of_your_own_may_take_micro_tokens_for_itself():
    class Own:
        split = OwnSizes.split

        def __init__(self, micro_tokens):
            self.micro_tokens = micro_tokens

    assert list(map(len, update(Measured(), Own(9), **{"accumulation.micro_tokens": 9}))) == [1, 8]


def test_a_length_that_is_no_count_is_refused():
    with pytest.raises(InputError, match=r"length returned 1\.5"):
        update(type("Task", (Measured,), {"length": lambda self, sample: 1.5})(), EvenSplit())
