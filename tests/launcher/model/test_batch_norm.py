"""BatchNorm gives the whole batch's answer, on any number of ranks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gacc.launcher.check.rank import check
from gacc.launcher.plan.hardware import assume
from gacc.launcher.plan.predict import predict
from tests.ranks import configure, on_ranks, train, train_all, train_each
from tests.reference import assert_same_run, reference


class NormAndRelu(nn.BatchNorm2d):
    """A subclass with a `forward` of its own, as timm has."""

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training).relu_()


class Stage(nn.Module):
    def __init__(self, layers, task=None):
        super().__init__()
        self.layers, self.task = layers, task

    def forward(self, hidden, batch):
        output = self.layers(batch["x"] if hidden is None else hidden)
        return output if self.task is None else self.task.summed(output, batch)


class Images:
    def __init__(self, penalty=False, scripted=False, norm="SyncBatchNorm"):
        self.penalty, self.scripted, self.norm = penalty, scripted, getattr(nn, norm)

    def model(self):
        last = nn.BatchNorm1d(5, affine=False, momentum=None)
        return nn.Sequential(
            nn.Sequential(nn.Conv2d(2, 3, 2), NormAndRelu(3)),
            nn.Sequential(nn.Conv2d(3, 4, 2), self.norm(4), nn.Tanh(), nn.Flatten()),
            nn.Sequential(nn.Linear(16, 5), torch.jit.script(last) if self.scripted else last, nn.Linear(5, 3)),
        )

    def stages(self, model, count):
        return [Stage(model[:1]), Stage(model[1:], self)]

    def dataset(self, split):
        return range(256 if split == "train" else 5)

    def collate(self, samples, seeds):
        images = [torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(i)) + i % 5 for i in samples]
        return {"x": torch.stack(images), "y": torch.tensor(samples) % 3}

    def outline(self, samples):
        return self.model(), {"x": torch.empty(samples, 2, 4, 4), "y": torch.zeros(samples, dtype=torch.int64)}

    def count(self, batch):
        return len(batch["y"])

    def summed(self, logits, batch):
        return F.cross_entropy(logits.float(), batch["y"], reduction="sum")

    def loss(self, model, batch):
        x = batch["x"].clone().requires_grad_()
        loss = self.summed(model(x), batch)
        if self.penalty and model.training:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return loss


KEYS = {"task._target_": f"{__name__}.Images", "optimizer": "sgd", "optimizer.lr": 0.1, "batch.size": 35}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (1, [{}]),
        (2, [{"sharding.stage": 0}, {"sharding.stage": 3, "activation_checkpointing": True}, {"task.penalty": True}]),
        pytest.param(3, [{"sharding.stage": 1}, {"sharding.stage": 2}], marks=slow),
        pytest.param(
            4, [{"pipeline.stages": 2}, {"batch.size": 3}, {"batch.size": 3, "sharding.stage": 3}], marks=slow
        ),
        pytest.param(2, [{"compile": True}], marks=slow),
    ],
    ids=str,
)
def test_by_default_it_equals_one_process_on_the_whole_batch(ranks, layouts):
    for layout, result in zip(layouts, train_each(ranks, [KEYS | layout for layout in layouts]), strict=True):
        assert_same_run(result, reference(KEYS | layout), 2e-4)
        assert not any("BatchNorm" in warning for warning in result.warnings)


@slow
def test_so_it_does_in_bf16_to_rounding():
    actual, expected = train(2, KEYS | {"precision": "bf16"}), reference(KEYS)
    assert actual.column("loss") == pytest.approx(expected.column("loss"), rel=0.02)


def test_a_split_that_the_user_asks_for_is_made_with_a_warning_and_the_plan_agrees():
    (result,) = train_each(1, [KEYS | {"accumulation.micro_batch": 16, "train.steps": 1}])
    assert "3 micro-batches" in result.summary["batch"] and "is a BatchNorm" in result.warnings[0]
    for keys, micro_batches in (({}, 1), ({"accumulation.micro_batch": 16}, 3)):
        config = configure(KEYS | keys | {"device": "cpu", "launch.nproc": 1})
        assert f"x {micro_batches} micro-batches" in str(predict(config, assume(config)))


def test_one_in_torchscript_is_refused_on_several_ranks():
    assert "2.1 is a BatchNorm in TorchScript" in train(2, KEYS | {"task.scripted": True}, fails=True).error


@slow
def test_gacc_check_passes_it_unless_the_user_splits_the_batch():
    keys = KEYS | {"batch.size": 9, "accumulation.steps": 3, "task.norm": "BatchNorm2d"}
    assert on_ranks(2, check, keys, 2, 16, False)[0].faults == []
    assert "is a BatchNorm" in on_ranks(2, check, keys, 2, 16, True)[0].faults[0]


class TwoHeads(Images):
    """The first half of a batch of 8 takes one BatchNorm, and the second half another."""

    def __init__(self, shared=True):
        super().__init__(norm="BatchNorm2d")
        self.shared_batch_norm = shared

    def model(self):
        return nn.ModuleDict({"body": super().model(), "heads": nn.ModuleDict({n: nn.BatchNorm1d(3) for n in "ab"})})

    def collate(self, samples, seeds):
        return super().collate(samples, seeds) | {"head": "ab"[samples[0] % 8 // 4]}

    def loss(self, model, batch):
        return self.summed(model["heads"][batch["head"]](model["body"](batch["x"])), batch)


def test_ranks_that_run_different_layers_are_stopped_unless_the_task_keeps_them_apart():
    keys = KEYS | {"task._target_": f"{__name__}.TwoHeads", "batch.size": 8, "train.steps": 1}
    first, second = train_all(2, keys)
    assert "this one heads.a" in first.error and "this one heads.b" in second.error
    assert "shared_batch_norm = False" in first.error
    assert [result.error for result in train_all(2, keys | {"task.shared": False})] == [None, None]


class Copying:
    def on_update(self, run, row):
        run.model["teacher"] = copy.deepcopy(run.model["student"]).requires_grad_(False)


class Taught(Images):
    def model(self):
        return nn.ModuleDict({"student": super().model(), "teacher": super().model().requires_grad_(False)})

    def loss(self, model, batch):
        return self.summed(model["student"](batch["x"]) + model["teacher"](batch["x"]), batch)


@slow
def test_a_layer_that_a_callback_puts_in_shares_its_statistics_too():
    keys = KEYS | {"task._target_": f"{__name__}.Taught", "callbacks.copy": {"_target_": f"{__name__}.Copying"}}
    assert_same_run(train(2, keys), train(1, keys), 2e-4)


class EvalThenTrain(Images):
    def loss(self, model, batch):
        was_training = model.training
        first = super().loss(model.eval(), batch)
        return first + super().loss(model.train(was_training), batch)


@slow
def test_a_loss_may_run_the_layers_in_eval_mode_first():
    keys = KEYS | {"task._target_": f"{__name__}.EvalThenTrain"}
    assert_same_run(train(2, keys), reference(keys), 2e-4)
