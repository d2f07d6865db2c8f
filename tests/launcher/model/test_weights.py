import weakref

import pytest
import torch

from gacc.launcher.assembly import job as building
from gacc.launcher.assembly.job import build_job
from gacc.launcher.engine.interface import fill_engine
from gacc.launcher.model.weights import fill
from tests.ranks import gathered, on_ranks
from tests.toys import Awkward


class Counting:
    """A source with no model behind it: each element is its own place in its tensor."""

    def fill(self, name, offset, out):
        out.copy_(torch.arange(offset, offset + len(out)))


def refilled(config, world):
    job = build_job(config, world)
    engine = job.state.engine
    assert all(piece.spec.name == piece.name for piece in engine.pieces)
    fill(engine.pieces, Counting())
    engine.publish()
    engine.wait()
    parameters = {spec.name: job.root.model.get_parameter(spec.name) for spec in job.tensors}
    return {name: gathered(job, p) for name, p in parameters.items()}


@pytest.mark.parametrize("keys", [{"sharding.stage": 2, "precision": "bf16"}, {"sharding.stage": 3}], ids=str)
def test_any_source_gives_every_rank_the_whole_weights_from_each_ranks_pieces(keys):
    for weights in on_ranks(3, refilled, keys):
        assert weights
        for name, weight in weights.items():
            assert weight.flatten().equal(torch.arange(weight.numel()).to(weight.dtype)), name


class Remembering(Awkward):
    """Builds another model on each rank, and keeps an eye on its tensors."""

    def model(self):
        torch.seed()
        model = super().model()
        self.kept = model.embed.weight.detach()
        self.values = self.kept.clone()
        self.others = [
            weakref.ref(p.untyped_storage())
            for p in model.parameters()
            if p is not model.embed.weight and p.requires_grad
        ]
        return model


def what_the_source_leaves(config, world):
    alive = []

    def watched(engine, model, source, *others):
        pieces = engine.pieces
        alive.append(sum(len(x) for _, x in source._slices.values()) <= sum(len(piece.master) for piece in pieces))
        alive.append([storage() for storage in tasks[0].others if storage() is not None] == [])
        fill_engine(engine, model, source, *others)

    tasks, make = [], building.make_task
    building.fill_engine, building.make_task = watched, lambda config: tasks.append(make(config)) or tasks[0]
    build_job(config, world)
    return alive, tasks[0].kept.equal(tasks[0].values)


def test_a_rank_sets_aside_only_its_share_and_never_writes_to_the_tasks_tensors():
    keys = {"task._target_": f"{__name__}.Remembering", "sharding.stage": 2}
    assert on_ranks(2, what_the_source_leaves, keys) == [([True, True], True)] * 2
