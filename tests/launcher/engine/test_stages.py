"""Stages 0 to 3 against the reference."""

import gc
import itertools
import random

import pytest
import torch
from torch import nn

from gacc.launcher.training.guards.averaging import LossGuard
from gacc.launcher.training.step import Step
from tests.launcher.training.test_parity import OPTIMIZERS
from tests.ranks import train, train_all, train_each
from tests.reference import assert_same_run, reference
from tests.toys import Awkward

SGD = OPTIMIZERS["sgd"]
SETTINGS = {
    "ranks": (2, 3, 4),
    "sharding.stage": (0, 1, 2, 3),
    "accumulation.steps": (1, 3),
    "optimizer": tuple(OPTIMIZERS),
    "groups.broadcast": (1, 2, 4),
    "groups.reduce": (1, 2, 4),
    "groups.hierarchical": (False, True),
    "groups.compute_stream": (False, True),
    "sharding.overlap": (True, False),
    "bucket.overlap": (True, False),
    "activation_checkpointing": (False, True),
    "task._target_": ("tests.toys.Awkward", "tests.toys.Peeking", "tests.toys.SharedLayer", "tests.toys.Deferred"),
}


def covering_every_pair():
    dice = random.Random(0)
    options = [[(key, value) for value in values] for key, values in SETTINGS.items()]
    missing = {pair for a, b in itertools.combinations(options, 2) for pair in itertools.product(a, b)}
    while missing:
        tries = [[dice.choice(choices) for choices in options] for _ in range(200)]
        best = max(tries, key=lambda case: len(missing.intersection(itertools.combinations(case, 2))))
        missing.difference_update(itertools.combinations(best, 2))
        yield dict(best)


@pytest.mark.parametrize("case", list(covering_every_pair()), ids=lambda case: "-".join(map(str, case.values())))
def test_every_pair_of_settings_equals_the_reference(case):
    keys = {key: value for key, value in case.items() if key != "ranks"} | OPTIMIZERS[case["optimizer"]]
    assert_same_run(train(case["ranks"], keys, per_node=2 if case["ranks"] == 4 else None), reference(keys))


def test_two_copies_of_the_state_at_every_stage_with_and_without_hierarchy():
    base = OPTIMIZERS["lamb"] | {"sharding.group_size": 2, "accumulation.steps": 2, "groups.reduce": 2}
    runs = [
        base | {"sharding.stage": stage, "groups.hierarchical": levels}
        for stage, levels in itertools.product(range(4), (False, True))
    ]
    expected = reference(base)
    for result in train_each(4, [*runs, base | {"sharding.stage": 3, "sharding.group_size": 1}]):
        assert_same_run(result, expected)


def test_twenty_updates_at_each_stage():
    keys = OPTIMIZERS["adamw"] | {"train.steps": 20, "accumulation.steps": 2}
    expected = reference(keys)
    for result in train_each(2, [keys | {"sharding.stage": stage} for stage in range(4)]):
        assert_same_run(result, expected)


@pytest.mark.parametrize("nested", [False, True])
def test_each_rank_takes_its_own_branch_of_one_shape(nested):
    keys = SGD | {"task._target_": "tests.toys.Branches", "task.left": [0, 1, 4, 5], "task.nested": nested}
    keys |= {"batch.size": 4, "train.steps": 3, "optimizer.weight_decay": 0.1}
    expected = reference(keys)
    for result in train_each(2, [keys | {"sharding.stage": stage} for stage in range(4)]):
        assert_same_run(result, expected)
    assert result.summary["sharding"] == "stage 3, 3 blocks over 2 ranks"


class Skipping(Awkward):
    """Three blocks of one shape, which sample 1 runs in its own way."""

    def __init__(self, order):
        super().__init__()
        self.order = order

    def model(self):
        model = super().model()
        model.blocks = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))
        return model

    def logits(self, model, batch):
        x = model.embed(batch["ids"])
        for index in self.order if 1 in batch["samples"].tolist() else range(3):
            x = model.blocks[index](x)
        return model.logits(x)


def skipping(order):
    return {"task._target_": f"{__name__}.Skipping", "task.order": order, "batch.size": 2, "sharding.stage": 3}


def test_at_stage_3_blocks_in_another_order_are_an_error_not_a_wrong_answer():
    assert "The ranks ran different blocks" in train(2, skipping([1, 0, 2]), fails=True).error


def test_at_stage_3_a_rank_that_skips_a_block_ends_the_job():
    assert "The ranks ran different blocks" in train(2, skipping([0, 2]), fails=True).error


def held(job):
    """Bytes of weights, gradients and optimizer state that this rank keeps between updates."""
    for step in range(2):
        Step(job).run(job.state.train[0, job.state.train.batch_size], step)
    job.state.engine.wait()
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter)]
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


class Deep(Awkward):
    def model(self):
        model = super().model()
        model.blocks = nn.ModuleList(nn.Sequential(nn.Linear(7, 2000), nn.Linear(2000, 7)) for _ in range(32))
        return model


def test_each_stage_keeps_what_it_should_and_no_more():
    keys = {"task._target_": f"{__name__}.Deep", "bucket.size_mb": 0.125, "train.steps": 1}
    weights = 32 * 30_007 * 4
    for stage, share in enumerate((4, 3, 2.5, 2)):
        kept = train(2, keys | {"sharding.stage": stage}, held).seen / weights
        assert share <= kept < share + 0.2, stage


class Normed(Awkward):
    def model(self):
        model = super().model()
        model.blocks.append(nn.BatchNorm1d(5))
        return model


@pytest.mark.parametrize("stage", [1, 3])
def test_buffers_agree_at_evaluation(stage):
    keys = {"task._target_": f"{__name__}.Normed", "task.held_out": 4, "sharding.stage": stage}
    first, second = (result.working["blocks.3.running_mean"] for result in train_all(2, keys))
    assert first.equal(second)
    assert first.any()


def forward_calls(job):
    LossGuard.check = lambda *_: None  # It runs forwards of its own.
    calls = []
    job.root.model.blocks[0].up.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("recomputes", [False, True])
def test_activation_checkpointing_runs_each_block_twice(recomputes):
    result = train(1, {"activation_checkpointing": recomputes, "train.steps": 1}, forward_calls)
    assert len(result.seen) == 1 + recomputes


def compiled_graphs(job):
    return torch._dynamo.utils.counters["stats"]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_compiled_blocks_equal_the_reference(stage):
    keys = SGD | {"sharding.stage": stage, "compile": True, "activation_checkpointing": stage % 2 == 1, "batch.size": 8}
    result = train(2, keys | {"launch.timeout_s": 280}, compiled_graphs)
    assert result.seen["unique_graphs"] > 0
    assert_same_run(result, reference(keys))
