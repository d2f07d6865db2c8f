"""Blocks that sharding or recomputing could change without a sign."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.launcher.training.test_parity import OPTIMIZERS
from tests.ranks import train, train_each
from tests.reference import assert_same_run, reference
from tests.toys import WIDTH, Awkward


def linear():
    return nn.Linear(WIDTH, WIDTH)


def hooked():
    layer = linear()
    layer.weight.register_hook(lambda grad: grad * torch.eye(WIDTH, device=grad.device))
    return layer


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(linear())


class Listed(nn.Module):
    def __init__(self, in_eval=True):
        super().__init__()
        self.layer, self.in_eval = linear(), in_eval
        self.kept = [self.layer.weight]

    def forward(self, x):
        return self.layer(x) @ self.kept[0] if self.training or self.in_eval else self.layer(x)


class Auxiliary(nn.Linear):
    """Works out a further loss after its output."""

    def forward(self, x):
        output = super().forward(x).tanh()
        self.aside = (x @ self.weight).square().sum()
        return output


class Boxing(nn.Linear):
    def forward(self, x):
        return SimpleNamespace(x=super().forward(x))


class Unboxing(nn.Module):
    def forward(self, box):
        return box.x


BLOCKS = {
    "auxiliary": lambda: Auxiliary(WIDTH, WIDTH),
    "boxing": lambda: Boxing(WIDTH, WIDTH),
    "unboxing": Unboxing,
    "linear": linear,
    "hooked": hooked,
    "scripted": scripted,
    "listed": Listed,
    "listed in training": lambda: Listed(in_eval=False),
    "in place": lambda: nn.Sequential(nn.ReLU(inplace=True), linear()),
    "no weights, in place": lambda: nn.ReLU(inplace=True),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(5), linear()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(linear()),
}


class Odd(Awkward):
    def __init__(self, kinds):
        super().__init__()
        self.kinds = kinds

    def model(self):
        model = super().model()
        model.blocks = nn.ModuleList(BLOCKS[kind]() for kind in self.kinds)
        return model

    def loss(self, model, batch):
        return super().loss(model, batch) + 0.01 * sum(getattr(block, "aside", 0) for block in model.blocks)


class LateReader(Odd):
    def __init__(self, product):
        super().__init__(["linear"])
        self.product = product

    def loss(self, model, batch):
        weight = model.blocks[0].weight if model.training else model.zeros
        return super().loss(model, batch) + (weight @ model.zeros if self.product else weight).sum()


def odd(*kinds):
    return OPTIMIZERS["sgd"] | {"task._target_": f"{__name__}.Odd", "task.kinds": kinds}


def test_hooks_kept_references_torchscript_and_changes_in_place_equal_the_reference():
    keys = odd("linear", "no weights, in place", "hooked", "listed", "scripted", "linear", "in place")
    expected = reference(keys)
    for result in train_each(2, [keys | {"sharding.stage": stage} for stage in (1, 2, 3)]):
        assert_same_run(result, expected)
    assert result.summary["sharding"] == "stage 3, 5 blocks and 1 large matrices over 2 ranks"


def test_a_kept_reference_that_the_trial_forward_misses_is_an_error():
    error = train(2, odd("listed in training") | {"sharding.stage": 3}, fails=True).error
    assert "reads blocks.0.layer.weight through a reference" in error


def test_recomputing_moves_buffers_once():
    keys = odd("batch norm", "spectral norm", "scripted")
    assert_same_run(train(1, keys | {"activation_checkpointing": True}), reference(keys))


def test_recomputing_refuses_a_block_that_changes_its_input():
    error = train(1, odd("linear", "in place") | {"activation_checkpointing": True}, fails=True).error
    assert "cannot run blocks.1 again" in error


def test_a_pipeline_takes_torchscript():
    keys = odd("scripted", "scripted", "hooked")
    assert_same_run(train(2, keys | {"pipeline.stages": 2}), reference(keys))


def test_a_hook_with_an_fp32_mask_works_in_low_precision():
    keys = odd("hooked")
    norms = train(1, keys | {"precision": "bf16"}).column("grad_norm")
    assert norms == pytest.approx(reference(keys).column("grad_norm"), rel=0.03)


def test_at_stage_3_auxiliary_losses_objects_and_gradient_penalties_equal_the_reference():
    runs = [odd("auxiliary", "boxing", "unboxing", "auxiliary"), {"task._target_": "tests.toys.Penalty"}]
    runs = [OPTIMIZERS["sgd"] | keys | {"sharding.stage": 3} for keys in runs]
    for keys, result, blocks in zip(runs, train_each(2, runs), (2, 0), strict=True):
        assert_same_run(result, reference(keys))
        assert result.summary["sharding"] == f"stage 3, {blocks} blocks over 2 ranks"


@pytest.mark.parametrize("product", [False, True])
def test_at_stage_3_a_read_that_the_trial_forward_misses_is_an_error(product):
    keys = {"task._target_": f"{__name__}.LateReader", "task.product": product, "sharding.stage": 3}
    assert "reads a weight outside its block" in train(2, keys, fails=True).error
