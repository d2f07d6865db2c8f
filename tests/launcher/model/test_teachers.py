"""A loaded part that is not frozen, and that the loss gives no gradient, stays in eval mode from the first update."""

import pytest
import torch
from torch import nn

from gacc.launcher.assembly.instantiate import describe_model
from gacc.launcher.assembly.loaders import example_batch
from gacc.launcher.data import order
from tests.ranks import configure, train_each
from tests.toys import Awkward, AwkwardModel, Stage


class Loadable(AwkwardModel):
    @classmethod
    def from_pretrained(cls, dropout):
        return cls(dropout).eval()


class Taught(Stage):
    def __init__(self, task, model):
        super().__init__(task, model["student"], 1, 3, False, True)
        self.teacher = model["teacher"]

    def forward(self, hidden, batch):
        with torch.no_grad():
            taught = self.teacher(batch["ids"])
        return self.score(AwkwardModel.logits(self, self.blocks(hidden)) - taught, batch)


class Distils(Awkward):
    def model(self):
        return nn.ModuleDict(
            {"student": Loadable.from_pretrained(0.0), "teacher": Loadable.from_pretrained(0.5).eval()}
        )

    def logits(self, model, batch):
        with torch.no_grad():
            taught = model["teacher"](batch["ids"])
        return model["student"](batch["ids"]) - taught

    def stages(self, model, count):
        return [Stage(self, model["student"], 0, 1, True, False), Taught(self, model)]


KEYS = {"task._target_": f"{__name__}.Distils", "train.steps": 3, "batch.size": 4, "clip.max_norm": None}
KEYS |= {"optimizer": "sgd", "optimizer.lr": 0.1, "optimizer.momentum": 0.0, "optimizer.weight_decay": 0.0}
KEYS |= {"schedule": "constant", "schedule.warmup_steps": 0}


def plain_losses(config):
    task = Distils()
    torch.manual_seed(config.seed)
    model = task.model()
    optimizer = torch.optim.SGD(model["student"].train().parameters(), lr=0.1)
    for step in range(3):
        batch = task.collate(*order.draw(config.seed, task.size, config.data.shuffle, 4 * step, 4))
        loss = task.loss(model, batch) / task.count(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.slow
def test_the_losses_are_those_of_a_plain_loop_in_any_layout():
    expected = list(plain_losses(configure(KEYS)))
    for result in train_each(2, [KEYS, KEYS | {"sharding.stage": 3}, KEYS | {"pipeline.stages": 2}]):
        assert result.column("loss") == pytest.approx(expected, rel=1e-5)


class Shrinks(Distils):
    calls = 0

    def loss(self, model, batch):
        self.calls += 1
        model["teacher"].gain.data.mul_(0.5)
        return super().loss(model, batch)


def test_the_forward_that_finds_a_teacher_leaves_no_trace():
    task = Shrinks()
    model = describe_model(task, 0, lambda samples: task.collate(list(range(samples)), []))
    assert (model["student"].training, model["teacher"].training, task.calls) == (True, False, 0)
    torch.testing.assert_close(model.state_dict(), describe_model(task, 0).state_dict(), rtol=0, atol=0)


class Consumes(Distils):
    def collate(self, samples, seeds):
        return super().collate([sample.pop("index") for sample in samples], seeds)


def test_the_forward_that_finds_a_teacher_leaves_the_samples_alone():
    task, samples = Consumes(), [{"index": 0}, {"index": 1}]
    model = describe_model(task, 0, lambda count: example_batch(task, samples, count))
    assert not model["teacher"].training and samples == [{"index": 0}, {"index": 1}]
