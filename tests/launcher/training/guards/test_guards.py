"""What `gacc train` says of the usual mistakes in a task."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gacc.launcher.training.guards.averaging import is_mean
from gacc.launcher.training.guards.randomness import unseeded
from tests.ranks import train_each
from tests.toys import Awkward, AwkwardModel

MEANS = {
    "mse": lambda x, y: F.mse_loss(x, x.detach() + 1),
    "cross-entropy": F.cross_entropy,
    "mean": lambda x, y: -x.log_softmax(1)[:, 0].mean().float(),
    "by rows": lambda x, y: x.square().sum() / len(x),
    "masked": lambda x, y: (x[:, 0] * (y >= 0)).sum() / (y >= 0).sum(),
    "with a penalty on weights": lambda x, y: F.cross_entropy(x, y) + 1e-4 * x[0].square().sum(),
    "doubled": lambda x, y: 2 * F.cross_entropy(x, y),
    "two": lambda x, y: F.cross_entropy(x, y) + 0.1 * x.square().mean(),
}
SUMS = {
    "cross-entropy": lambda x, y: F.cross_entropy(x, y, reduction="sum"),
    "multiplied back": lambda x, y: F.cross_entropy(x, y) * len(x),
    "multiplied from the left": lambda x, y: torch.tensor(5) * F.cross_entropy(x, y) / 2,
    "of one-row cross-entropies": lambda x, y: sum(F.cross_entropy(x[i, None], y[i, None]) for i in range(4)),
    "of each sample's mean error": lambda x, y: sum(F.mse_loss(row, row.detach() + 1) for row in x),
    "of each row's mean": lambda x, y: x.square().mean(1).sum(),
    "over features": lambda x, y: x.square().sum(0).mean(),
    "halved": lambda x, y: x.square().sum() / 2,
    "with a penalty": lambda x, y: x.sum() + 0.01 * 5 * x.square().mean(),
    "with no gradient": lambda x, y: x.detach().mean(),
}


@pytest.mark.parametrize("loss", [*MEANS.values(), *SUMS.values()], ids=[*MEANS, *SUMS])
def test_a_mean_is_told_from_a_sum(loss):
    assert is_mean(loss(torch.ones(5, 3, requires_grad=True), torch.arange(5) % 3), {5}) == (loss in MEANS.values())


class Mean(Awkward):
    def score(self, logits, batch):
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


class MeanMetric(Awkward):
    def metrics(self, model, batch):
        return {"share": (batch["ids"] >= 0).float().mean(), "seen": batch["ids"].numel()}


class Normed(Awkward):
    def model(self):
        model = super().model()
        model.norm = nn.BatchNorm1d(3)
        return model


class Drawn:
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return self.generator.randrange(1000)


class RandomData(Awkward):
    def dataset(self, split):
        return Drawn(random.Random(0)) if split == "train" else None


class RandomCollate(Awkward):
    def collate(self, samples, seeds):
        return super().collate(samples, seeds) | {"noise": torch.rand(3)}


def test_train_warns_once_of_each_mistake_on_any_layout():
    runs = {
        "`loss` looks like a mean": [
            {"task._target_": f"{__name__}.Mean"} | more for more in ({}, {"sharding.stage": 3}, {"pipeline.stages": 2})
        ],
        "metric share is the same": [{"task._target_": f"{__name__}.MeanMetric", "task.held_out": 5, "eval.every": 1}],
        "norm is a BatchNorm": [{"task._target_": f"{__name__}.Normed", "accumulation.micro_batch": 2}],
        "draws from a generator of its own": [{"task._target_": f"{__name__}.RandomData"}],
    }
    cases = [(words, keys | {"train.steps": 2}) for words, each in runs.items() for keys in each]
    for (words, _), result in zip(cases, train_each(2, [keys for _, keys in cases]), strict=True):
        assert [words in warning for warning in result.warnings if "task" in warning or "Norm" in warning] == [True]


class Consuming(Awkward):
    def dataset(self, split):
        return [{"index": torch.tensor(index)} for index in range(40)] if split == "train" else None

    def collate(self, samples, seeds):
        return super().collate([int(sample.pop("index").add_(1)) - 1 for sample in samples], seeds)


def test_a_sound_task_gets_no_warning_and_its_samples_are_left_alone():
    plain, consuming = train_each(
        1, [{"task.held_out": 5, "task.size": 40}, {"task._target_": f"{__name__}.Consuming"}]
    )
    assert plain.warnings == consuming.warnings == [] and plain.column("loss") == consuming.column("loss")


class Loadable(AwkwardModel):
    @classmethod
    def from_pretrained(cls):
        return cls(dropout=0.1).eval()


class TwoModels(Awkward):
    def __init__(self, frozen=True):
        super().__init__()
        self.frozen = frozen

    def model(self):
        teacher = Loadable.from_pretrained().requires_grad_(not self.frozen)
        return nn.ModuleDict({"student": Loadable.from_pretrained(), "teacher": teacher})

    def logits(self, model, batch):
        return model["student"](batch["ids"]) - model["teacher"](batch["ids"]).detach()


def test_only_a_loaded_model_that_gets_no_gradient_is_taken_for_a_teacher():
    keys = {"task._target_": f"{__name__}.TwoModels", "train.steps": 1}
    frozen, loose = train_each(1, [keys, keys | {"task.frozen": False}])
    assert frozen.warnings == []
    assert [warning.partition(",")[0] for warning in loose.warnings] == ["teacher gets no gradient"]


def test_the_part_that_draws_is_named():
    draws = [(0, 0), (1, 1)]
    assert unseeded(Awkward(), range(9), draws) is None
    assert "`collate` is random" in unseeded(RandomCollate(), range(9), draws)
    assert "a generator of its own" in unseeded(Awkward(), Drawn(random.Random(0)), draws)
    assert unseeded(Awkward(), Drawn(random), draws) is None
