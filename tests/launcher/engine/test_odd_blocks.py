"""Blocks that sharding or recomputing could change without a sign."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.launcher.training.test_parity import OPTIMIZERS
from tests.ranks import train, train_each
from tests.reference import assert_same_run, reference
from tests.toys import WIDTH, Awkward, Deferring, Penalty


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


class Lending(nn.Linear):
    """Hands the next block a view of its weight."""

    def forward(self, x):
        return super().forward(x), self.weight.t()


class Borrowing(nn.Linear):
    def forward(self, pair):
        return super().forward(pair[0] @ pair[1])


BLOCKS = {
    "lending": lambda: Lending(WIDTH, WIDTH),
    "borrowing": lambda: Borrowing(WIDTH, WIDTH),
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

    stages = Awkward.stages


class DeferredOdd(Deferring, Odd):
    pass


class DeferredPenalty(Deferring, Penalty):
    pass


class LateReader(Odd):
    """Reads weights outside their modules in training only, which the trial forward misses."""

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        late = model.blocks[0].weight.square().sum() + model.embed.weight.square().sum() if model.training else 0
        return loss + 0.01 * late * self.count(batch)


class Reentrant(Odd):
    """Checkpoints its first two blocks together and the others one by one, which hides them from the graph."""

    def logits(self, model, batch):
        x = model.embed(batch["ids"])
        for part in (nn.Sequential(*model.blocks[:2]), *model.blocks[2:]):
            x = checkpoint(part, x, use_reentrant=True)
        return model.logits(x)


class SomeSamples(Odd):
    """Reads its embedding again after the blocks, for one sample only."""

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        return loss + 0.01 * model.embed.weight.square().sum() if 1 in batch["samples"].tolist() else loss


class Averaging(Odd):
    """In training, moves a frozen block's weights in place. It does so once for each update."""

    def model(self):
        model = super().model()
        model.blocks[1].requires_grad_(False)
        return model

    def loss(self, model, batch):
        if model.training:
            model.blocks[1].weight.data.lerp_(model.blocks[0].weight.data, 0.3)
        return super().loss(model, batch)


class Slicing(Deferring, Odd):
    """Takes a view of one matrix before the blocks and uses it between them, and differentiates through another."""

    def model(self):
        model = super().model()
        model.places, model.first = nn.Embedding(9, WIDTH), linear().requires_grad_(False)
        return model

    def loss(self, model, batch):
        places, start = model.places.weight[:5][None], model.embed(batch["ids"])
        x = model.first(start)
        for block in model.blocks:
            x = block(x) * places
        loss = self.score(model.logits(x), batch)
        return loss + torch.autograd.grad(loss, start, create_graph=True)[0].square().sum()


class Keeping(Odd):
    """Keeps a view of its embedding from one call to the next."""

    def loss(self, model, batch):
        self.kept = getattr(self, "kept", None) or [model.embed.weight.detach()]
        assert self.kept[0].untyped_storage().nbytes()
        return super().loss(model, batch)


def odd(*kinds, task="Odd"):
    return OPTIMIZERS["sgd"] | {"task._target_": f"{__name__}.{task}", "task.kinds": kinds}


def test_hooks_kept_references_torchscript_and_changes_in_place_equal_the_reference():
    keys = odd("linear", "no weights, in place", "hooked", "listed", "scripted", "linear", "in place")
    expected = reference(keys)
    for result in train_each(2, [keys | {"sharding.stage": stage} for stage in (1, 2, 3)]):
        assert_same_run(result, expected)
    assert result.summary["sharding"] == "stage 3, 5 blocks over 2 ranks"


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


def test_at_stage_3_odd_uses_of_weights_equal_the_reference():
    kinds = "auxiliary", "boxing", "unboxing", "lending", "borrowing", "hooked", "listed in training", "auxiliary"
    runs = [
        (odd(*kinds), 7, 0),
        (odd(*kinds, task="DeferredOdd"), 7, 2),
        (odd(*kinds, task="DeferredOdd") | {"sharding.embeddings": False}, 7, 0),
        (odd("linear", "linear", task="LateReader") | {"sharding.embeddings": True}, 2, 2),
        (odd(*["linear"] * 4, task="Reentrant") | {"sharding.embeddings": True}, 4, 2),
        (odd("linear", task="Keeping") | {"sharding.embeddings": True}, 1, 1),
        (odd("linear", task="SomeSamples"), 1, 0),
        (odd("linear", "linear", task="Averaging") | {"accumulation.steps": 1}, 2, 0),
        (odd("linear", "linear", task="Slicing"), 2, 4),
        (OPTIMIZERS["sgd"] | {"task._target_": "tests.toys.Penalty"}, 0, 0),
        (OPTIMIZERS["sgd"] | {"task._target_": f"{__name__}.DeferredPenalty"}, 3, 2),
    ]
    results = train_each(2, [{"sharding.stage": 3, "accumulation.steps": 2} | keys for keys, *_ in runs])
    for (keys, blocks, outside), result in zip(runs, results, strict=True):
        assert_same_run(result, reference(keys))
        matrices = f"; matrices outside them: {outside}" if outside else ""
        assert result.summary["sharding"] == f"stage 3, {blocks} blocks over 2 ranks{matrices}"
