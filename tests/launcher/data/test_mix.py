"""The order of a mix, and runs on one."""

import itertools
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gacc.launcher.data import interleave, order
from gacc.launcher.data.mix import Mix, Source
from gacc.launcher.errors import InputError
from tests import ranks
from tests.launcher.checkpoint.runs import go, go_each, rows
from tests.toys import Awkward

WEIGHTS = st.lists(st.integers(0, 60), min_size=1, max_size=9).filter(any)
SAMPLES = {"web": range(11), "code": range(100, 105), "maths": range(200, 207)}


def mix_of(**weights):
    return Mix({name: Source(SAMPLES[name], weight) for name, weight in weights.items()})


def drawn(mix, start, count, seed=0, shuffle=True):
    return [mix[index] for index in mix.draw(seed, shuffle, start, count)[0]]


def of_source(samples, name):
    return [sample for sample in samples if sample in SAMPLES[name]]


@given(WEIGHTS)
def test_every_prefix_is_within_one_sample_of_its_shares_and_can_be_reached_directly(weights):
    counts, total = [0] * len(weights), sum(weights)
    for position, source in enumerate(interleave.following(weights, counts, 2 * total + 3), 1):
        counts = [count + (index == source) for index, count in enumerate(counts)]
        assert all(
            abs(count * total - position * weight) < total for count, weight in zip(counts, weights, strict=True)
        )
        if position % 7 == 0:
            assert interleave.counts_at(weights, position) == counts


@settings(max_examples=20)
@given(st.lists(st.floats(0.001, 1), min_size=2, max_size=30), st.integers(0, 10**15))
def test_so_it_is_far_into_the_stream_with_any_decimals(weights, start):
    mix = Mix({f"{index:02}": Source([index], weight) for index, weight in enumerate(weights)})
    whole = [entry["weight"] for entry in mix.state_dict()["sources"]]
    counts = Counter(dict(enumerate(interleave.counts_at(whole, start))))
    shares = [Fraction(str(weight)) / sum(map(Fraction, map(str, weights))) for weight in weights]
    for position, source in enumerate(drawn(mix, start, 1100), start + 1):
        counts[source] += 1
        assert counts[source] - position * shares[source] < 1
    assert all(abs(counts[source] - position * share) < 1 for source, share in enumerate(shares))


def test_each_source_has_its_own_epochs_whatever_the_others_are():
    samples = drawn(mix_of(web=4, code=1), 0, 2200)
    assert samples == drawn(mix_of(code=0.2, web=0.8), 0, 2200)
    assert samples[1000:1100] == drawn(mix_of(web=4, code=1), 1000, 100)
    for name in ("web", "code"):
        own = of_source(samples, name)
        assert own == [SAMPLES[name][index] for index in order.draw(0, len(SAMPLES[name]), True, 0, len(own))[0]]
    assert samples != drawn(mix_of(web=4, code=1), 0, 2200, seed=1)
    assert drawn(mix_of(web=1, code=1), 0, 4, shuffle=False) == [100, 0, 101, 1]
    assert mix_of(web=3).draw(5, True, 7, 30) == order.draw(5, 11, True, 7, 30)
    twins = drawn(Mix(dict.fromkeys("ab", Source(range(50), 1, "same"))), 0, 20)
    assert twins[::2] != twins[1::2]


def test_when_the_mix_changes_each_source_goes_on_from_its_own_place():
    state, position, samples = None, 6, drawn(mix_of(web=1), 0, 6)
    for weights in ({"web": 4, "code": 1}, {"maths": 1, "code": 2}, {"maths": 1, "code": 2}, {"web": 1, "code": 1}):
        (mix := mix_of(**weights)).go_on(state, "web", position)
        samples += (new := drawn(mix, position, 13))
        assert all(abs(len(of_source(new, x)) - 13 * w / sum(weights.values())) < 2 for x, w in weights.items())
        state, position = mix.state_dict(), position + 13
    for name in SAMPLES:
        own = of_source(samples, name)
        assert own == drawn(mix_of(**{name: 1}), 0, len(own))
    epochs = len(of_source(samples, "code")) / 5
    assert mix.describe(position)["source code"] == f"50% of the samples, {epochs:.3g} epochs of 5 samples"


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        *(({"web": 1, "code": bad}, "weight .* for code") for bad in (-1, float("nan"), float("inf"), "2", True)),
        ({"web": 0}, "no source with a weight above 0"),
        ({}, "no source"),
        ({"web": 1e7, "code": 1}, "gives code a share of 1e-07"),
    ],
)
def test_bad_weights_are_named(weights, words):
    with pytest.raises(InputError, match=words):
        mix_of(**weights)


def test_an_empty_source_is_named():
    with pytest.raises(InputError, match="source code of the mix has no samples"):
        Mix({"web": Source([1]), "code": Source([])})


class Mixed(Awkward):
    def __init__(self, weights, only=None):
        self.weights, self.only, self.unlabelled, self.dropout = weights, only, (), 0.0

    def dataset(self, split):
        return SAMPLES[self.only] if split == "eval" and self.only else mix_of(**self.weights)


RUN = {"task._target_": f"{__name__}.Mixed", "task.weights": {"web": 4, "code": 1}, "data.shuffle": True}


@pytest.mark.slow
def test_a_run_is_the_same_on_any_ranks_and_workers_and_after_a_resume(tmp_path):
    go(1, tmp_path / "whole", RUN | {"train.steps": 6})
    go(3, tmp_path / "parts", RUN | {"train.steps": 3, "sharding.stage": 3})
    other = RUN | {"task.weights": {"web": 1, "code": 1}, "train.steps": 6}
    keys = RUN | {"train.steps": 6, "data.workers": 2, "accumulation.steps": 2}
    refused, _ = go_each(2, [(tmp_path / "parts", other), (tmp_path / "parts", keys)])
    assert isinstance(refused, InputError)
    assert "mix code 0.2, web 0.8 -> code 0.5, web 0.5" in str(refused) and "checkpoint.branch_from" in str(refused)
    parts = [row for row in rows(tmp_path / "parts") if (row["kind"], row["step"]) != ("eval", 3)]
    for ours, expected in itertools.zip_longest(parts, rows(tmp_path / "whole")):
        assert ours | {"kind": 0, "skipped": 0} == pytest.approx(expected | {"kind": 0, "skipped": 0}, rel=1e-4)


def test_each_source_has_its_loss_and_the_overall_one_follows_the_weights():
    mixed, *alone = ranks.train_each(2, [RUN, RUN | {"task.only": "web"}, RUN | {"task.only": "code"}])
    task, total, terms = Awkward(), 0, 0
    for (name, weight), result in zip(RUN["task.weights"].items(), alone, strict=True):
        (loss,) = result.column("eval_loss", "eval")
        assert mixed.column(f"eval_loss/{name}", "eval") == [loss]
        expected = weight * task.count(task.collate(list(SAMPLES[name]), [])) / len(SAMPLES[name])
        total, terms = total + expected * loss, terms + expected
    assert mixed.column("eval_loss", "eval") == [pytest.approx(total / terms)]
