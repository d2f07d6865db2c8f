"""What `gacc train` says of the usual mistakes in a task."""

import random
from collections import deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gacc.launcher.training.guards.averaging import LossGuard, is_mean
from gacc.launcher.training.guards.randomness import unseeded
from tests import ranks
from tests.ranks import train_each
from tests.toys import Awkward, AwkwardModel


def in_batch_negatives(x, reduction):
    return F.cross_entropy(x @ x.T, torch.arange(len(x)), reduction=reduction)


MEANS = {
    "cross-entropy": F.cross_entropy,
    "negative": lambda x, y: x.log_softmax(1)[:, 0].mean(),
    "by rows": lambda x, y: x.square().sum() / len(x),
    "with a penalty on weights": lambda x, y: F.cross_entropy(x, y) + 1e-4 * x[0].square().sum(),
    "with some noise": lambda x, y: F.cross_entropy(x + 0.01 * torch.randn_like(x), y),
    "with in-batch negatives": lambda x, y: in_batch_negatives(9 * x, "mean"),
    "of pairs": lambda x, y: torch.cdist(x, x).mean(),
}
SUMS = {
    "cross-entropy": lambda x, y: F.cross_entropy(x, y, reduction="sum"),
    "multiplied back": lambda x, y: F.cross_entropy(x, y) * len(x),
    "of each row's mean": lambda x, y: x.square().mean(1).sum(),
    "over features": lambda x, y: x.square().sum(0).mean(),
    "with a small mean": lambda x, y: x.sum() + 0.05 * x.square().mean(),
    "mostly noise": lambda x, y: torch.randn(len(x)).square().sum(),
    "with in-batch negatives": lambda x, y: in_batch_negatives(x, "sum"),
    "zero": lambda x, y: 0 * x.sum(),
    "not finite": lambda x, y: x.mean() / 0,
}


@pytest.mark.parametrize("loss", [*MEANS.values(), *SUMS.values()], ids=[*MEANS, *SUMS])
def test_a_mean_is_told_from_a_sum(loss):
    torch.manual_seed(0)
    x, y = torch.eye(2, 3), torch.arange(2)
    assert is_mean(lambda copies: loss(x.repeat(copies, 1), y.repeat(copies)).item()) == (loss in MEANS.values())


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
        of_guards = [each for each in result.warnings if "The task's" in each or "Norm" in each]
        assert [words in warning for warning in of_guards] == [True]


class Stateful(Awkward):
    """Its loss depends on its earlier calls, through each kind of state that a trial must leave alone."""

    def __init__(self, changes=None):
        super().__init__()
        self.changes = changes
        self.calls, self.seen, self.total = 0, [], torch.zeros(())
        self.python, self.torch = random.Random(0), torch.Generator().manual_seed(0)
        self.average = nn.Linear(1, 1).requires_grad_(False)
        self.recent, self.counts = deque(maxlen=100), np.zeros(2)
        self.warm_up = SimpleNamespace(calls=0, rng=np.random.default_rng(0))
        self.tables = {"seen": [], "total": torch.zeros(()), "rng": np.random.RandomState(0)}

    def model(self):
        model = super().model()
        model.register_buffer("queue", torch.zeros(2, 2))
        return model

    def loss(self, model, batch):
        self.calls += 1
        self.seen.append(0)
        self.total.add_(1)
        model.queue.data.add_(1)
        if self.changes is not None:
            {"model": model.gain, "outside": self.average.bias}[self.changes].data.mul_(0.9)
        drawn = self.python.random() + torch.rand((), generator=self.torch)
        state = self.calls + len(self.seen) + self.total + model.queue.sum() + drawn + self.average.bias.sum()
        return super().loss(model, batch) * (state + self.other_state())

    def other_state(self):
        self.recent.append(0)
        self.counts += 1
        self.warm_up.calls += 1
        self.tables["seen"].append(0)
        self.tables["total"] += 1
        counted = len(self.recent) + self.counts.sum() + self.warm_up.calls + len(self.tables["seen"])
        return counted + self.tables["total"] + self.warm_up.rng.random() + self.tables["rng"].rand()


class Fussy(Awkward):
    """Its first or last block cannot run on a single sample."""

    def __init__(self, block):
        super().__init__()
        self.block = block

    def model(self):
        model = super().model()
        model.blocks[self.block].register_forward_pre_hook(self.refuse_one_sample)
        return model

    @staticmethod
    def refuse_one_sample(block, inputs):
        assert len(inputs[0]) > 1


def with_and_without_the_trial(config, world, runs):
    found = []
    for keys in runs:
        tried = ranks._train(ranks.configure(keys), world, None)
        with mock.patch.object(LossGuard, "check"):
            untried = ranks._train(ranks.configure(keys), world, None)
        found.append((tried.error, tried.column("loss"), untried.column("loss")))
    return found


def test_the_trial_of_the_loss_changes_no_result():
    runs = [{"task._target_": f"{__name__}.Stateful", "task.changes": each} for each in (None, "model", "outside")]
    fussy = {"task._target_": f"{__name__}.Fussy", "batch.size": 4}
    runs += [fussy | {"task.block": 0, "pipeline.stages": 2}, fussy | {"task.block": 2, "pipeline.stages": 2}]
    runs += [fussy | {"task.block": 2, "sharding.stage": 3}]
    runs = [keys | {"train.steps": 3} for keys in runs]
    for error, tried, untried in ranks.on_ranks(2, with_and_without_the_trial, {}, runs)[0]:
        assert (error, len(tried), tried) == (None, 3, untried)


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


class Uncopyable(MeanMetric):
    def dataset(self, split):
        return [memoryview(bytes([index])) for index in range(8)]

    def collate(self, samples, seeds):
        return super().collate([sample[0] for sample in samples], seeds)


def test_the_guards_take_samples_that_cannot_be_copied():
    (result,) = train_each(1, [{"task._target_": f"{__name__}.Uncopyable", "train.steps": 1}])
    assert result.error is None and ["is no sum" in warning for warning in result.warnings] == [True]


class Loadable(AwkwardModel):
    @classmethod
    def from_pretrained(cls):
        return cls(dropout=0.1).eval()


class TwoModels(Awkward):
    def __init__(self, teacher="frozen"):
        super().__init__()
        self.teacher = teacher

    def model(self):
        teacher = Loadable.from_pretrained().requires_grad_(self.teacher != "frozen").train(self.teacher == "training")
        return nn.ModuleDict({"student": Loadable.from_pretrained(), "teacher": teacher})

    def logits(self, model, batch):
        return model["student"](batch["ids"]) - model["teacher"](batch["ids"]).detach()


def test_only_a_teacher_in_training_mode_gets_a_warning():
    keys = {"task._target_": f"{__name__}.TwoModels", "train.steps": 1}
    frozen, loaded, training = train_each(1, [keys | {"task.teacher": x} for x in ("frozen", "loaded", "training")])
    assert frozen.warnings == loaded.warnings == []
    assert [warning.partition(",")[0] for warning in training.warnings] == ["teacher gets no gradient"]


def test_the_part_that_draws_is_named():
    draws = [(0, 0), (1, 1)]
    assert unseeded(Awkward(), range(9), draws) is None
    assert "`collate` is random" in unseeded(RandomCollate(), range(9), draws)
    assert "a generator of its own" in unseeded(Awkward(), Drawn(random.Random(0)), draws)
    assert unseeded(Awkward(), Drawn(random), draws) is None
