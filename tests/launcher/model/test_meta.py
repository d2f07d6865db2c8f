"""Tasks that opt in to a meta build with `initialise`."""

import pytest
import torch
from torch import nn
from torch.distributions import Normal, Uniform

from gacc.launcher.assembly.instantiate import describe_model, make_model
from gacc.launcher.assembly.job import build_job
from gacc.launcher.errors import InputError
from gacc.launcher.model import first_weights, meta
from gacc.launcher.model.first_weights import FirstWeights
from gacc.launcher.strategies.sharding import Zero
from gacc.recipes.bert import BertTask
from gacc.recipes.gpt import GptTask
from tests.launcher.checkpoint.runs import go, saved
from tests.ranks import Result, configure, on_ranks, snapshot
from tests.toys import Awkward


class Drawn(Awkward):
    def __init__(self, **keys):
        super().__init__(**keys)
        self.read = {}

    def model(self):
        model = super().model()
        assert all(p.is_meta for p in model.parameters())
        model.blocks[2].down.weight.data = model.blocks[2].down.weight.new_empty(7, 2)[:, :1]  # Frozen, with gaps.
        model.register_buffer("table", torch.arange(5.0).cos(), persistent=False)
        return model

    def initialise(self, name, shape):
        if name == "zeros":
            return self  # A source.
        if name == "blocks.1.up.bias":
            return torch.randn(shape)
        return Normal(0.0, 0.5) if len(shape) == 2 else Uniform(0.5, 1.0) if shape else 0.7

    def fill(self, name, offset, out):
        self.read[name] = self.read.get(name, 0) + len(out)
        out.copy_(torch.arange(offset, offset + len(out)) / 100)


class OwnBuild(Zero):
    def build(self, setup):
        assert not any(p.is_meta for p in setup.root.model.parameters())
        return super().build(setup)


def starts(config, world, configs):
    first_weights.BLOCK, found = 16, []
    for each in configs:
        job = build_job(each, world)
        snapshot(job, result := Result())
        found.append((result.weights, job.root.task.read, job.root.model.table))
    return found


def test_a_random_start_is_the_same_on_every_layout_and_differs_by_seed(monkeypatch):
    monkeypatch.setattr(first_weights, "BLOCK", 16)
    whole, other = (dict(make_model(Drawn(), seed).state_dict()) for seed in (0, 1))
    layouts = [{"sharding.stage": 3}, {"sharding.stage": 2, "bucket.size_mb": 1e-5}, {"pipeline.stages": 3}]
    layouts += [{"sharding.stage": 3, "sharding._target_": f"{__name__}.OwnBuild"}]
    keys = {"task._target_": f"{__name__}.Drawn"}
    ranks = on_ranks(3, starts, keys, [configure(keys | layout) for layout in layouts])
    for weights, *_ in (start for rank in ranks for start in rank):
        torch.testing.assert_close(weights, whole, rtol=0, atol=0)
    assert ranks[0][0][2].equal(torch.arange(5.0).cos())
    assert [name for name in whole if whole[name].equal(other[name])] == ["gain", "zeros"]
    # Each element is read once, and in a pipeline only by its stage.
    assert sum(rank[0][1].get("zeros", 0) for rank in ranks) == 49
    assert [rank[2][1] for rank in ranks] == [{}, {}, {"zeros": 49}]


def test_the_draws_have_their_distribution_and_no_block_or_tensor_repeats(monkeypatch):
    monkeypatch.setattr(first_weights, "BLOCK", 10_000)
    with meta.deferring():
        model = nn.Sequential(nn.Linear(200, 100), nn.Linear(200, 100))
    state = torch.get_rng_state()
    meta.materialise(model, FirstWeights(lambda *_: Normal(1.0, 0.5), model, 0))
    blocks = torch.cat([layer.weight.detach().view(2, -1) for layer in model])
    assert (blocks.mean().item(), blocks.std().item()) == pytest.approx((1, 0.5), abs=0.01)
    assert (blocks.corrcoef() - torch.eye(4)).abs().max() < 0.04
    assert torch.get_rng_state().equal(state)


def test_a_resume_reads_no_first_weights_and_restores_frozen_ones(tmp_path):
    keys = {"task._target_": f"{__name__}.Drawn", "optimizer": "adamw", "sharding.stage": 3}
    go(1, tmp_path / "unbroken", keys)
    go(3, tmp_path / "run", keys | {"train.steps": 2})
    go(2, tmp_path / "run", keys | {"task._target_": f"{__name__}.Unreadable"})
    torch.testing.assert_close(saved(tmp_path / "run"), saved(tmp_path / "unbroken"))


class Unreadable(Drawn):
    def initialise(self, name, shape):
        raise AssertionError


def test_who_opts_in():
    class Applying(Awkward):
        def initialise(self, module): ...

    class OwnModel(GptTask):
        def model(self):
            return super().model()

    class OwnLoss(GptTask):
        def loss(self, model, batch): ...

    class OptedIn(OwnModel):
        initialise = GptTask.initialise

    kinds = {GptTask: True, OwnModel: False, OwnLoss: True, OptedIn: True}
    assert (meta.defers(Drawn()), meta.defers(Awkward()), meta.defers(Applying())) == (True, False, False)
    tasks = [kind({}, {"tokenizer": "bytes"}) for kind in kinds]
    assert [describe_model(task, 0).head.norm.weight.is_meta for task in tasks] == list(kinds.values())
    torch.testing.assert_close(make_model(tasks[0], 3).state_dict(), make_model(tasks[1], 3).state_dict())


@pytest.mark.parametrize(
    ("change", "start", "message"),
    [
        (None, None, "returned NoneType for gain"),
        (None, Normal(torch.zeros(2), 1.0), "a distribution of several numbers"),
        (None, torch.zeros(3), r"tensor of shape \(3,\) for gain"),
        (lambda model: model.to("cpu"), 0.0, "Do not move the model"),
        (lambda model: model.register_buffer("copy", model.zeros.detach()), 0.0, "leaves copy on the meta device"),
    ],
)
def test_mistakes_are_named(change, start, message):
    class Task(Awkward):
        def model(self):
            model = super().model()
            change and change(model)
            return model

        def initialise(self, name, shape):
            return start

    with pytest.raises(InputError, match=message):
        make_model(Task(), 0)


def test_a_module_that_is_built_beside_the_model_is_named():
    class Teaching(Drawn):
        def model(self):
            self.teacher = nn.Linear(2, 2)
            return super().model()

    with pytest.raises(InputError, match="The task's teacher was built in model"):
        make_model(Teaching(), 0)


def test_gpt_and_bert_draw_as_they_are_described():
    for kind, scaled in ((GptTask, 0.01), (BertTask, 0.02)):
        for name, p in make_model(kind({"layers": 2}, {"tokenizer": "bytes"}), 0).named_parameters():
            if p.dim() == 1:
                assert p.eq(name.endswith("weight")).all(), name
            else:
                std = scaled if name.endswith((".out.weight", ".down.weight")) else 0.02
                assert p.std().item() == pytest.approx(std, rel=0.15 if p.numel() < 1000 else 0.03), name
