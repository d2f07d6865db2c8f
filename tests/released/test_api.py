"""Programs that were written against a release keep working."""

import inspect
import pkgutil
from dataclasses import replace
from pathlib import Path

import pytest

from gacc.launcher.engine.flat import FlatEngine
from gacc.launcher.strategies.sharding import Zero
from gacc.ops.shard import Piece
from tests.ranks import train
from tests.reference import assert_same_run, reference

LINES = Path(__file__).with_name("names.txt").read_text().splitlines()
NAMES = [line for line in LINES if line and not line.startswith("#")]


def is_optional(parameter):
    is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    return is_variadic or parameter.default is not parameter.empty


def test_every_released_name_imports_and_takes_its_old_arguments():
    for line in NAMES:
        path, has_parameters, listed = line.rstrip(")").partition("(")
        found = pkgutil.resolve_name(path)
        if not has_parameters:
            continue
        old = listed.replace(",", " ").split()
        now = [parameter for parameter in inspect.signature(found).parameters.values() if parameter.name != "self"]
        assert [parameter.name for parameter in now[: len(old)]] == old, line
        assert all(map(is_optional, now[len(old) :])), line


class Counting(FlatEngine):
    def __init__(self, setup, stage):
        super().__init__(setup, stage)
        self.updates = 0

    def publish(self):
        self.updates += 1
        super().publish()


class OwnEngine:
    """Reads what a sharding could always read, and makes its pieces by position."""

    def build(self, setup):
        mesh = setup.mesh
        rank = mesh.world.rank
        first = rank // 2 * 2
        assert mesh.group("shard", communicator=1).ranks == (first, first + 1)
        assert mesh.group("replica").ranks == (rank % 2, rank % 2 + 2)
        assert mesh.group("replica", "shard").ranks == (0, 1, 2, 3)
        assert mesh.group("pipeline").ranks == (rank,)
        assert mesh.size("shard") == 2
        assert mesh.world.broadcast_object(rank) == 0
        assert setup.config.data.seq_len == 128
        before = {name: p.detach().clone() for name, p in setup.root.model.named_parameters()}
        engine = Counting(replace(setup), 1)
        assert all(p.equal(before[name]) for name, p in setup.root.model.named_parameters())
        engine.pieces = [Piece(p.name, p.offset, p.grad, p.master, p.weight) for p in engine.pieces]
        return engine


class OwnZero(Zero):
    def build(self, setup):
        engine = super().build(setup)
        engine.summary["mine"] = "built"
        return engine


def shapes(job):
    return all(piece.spec.shape == job.root.model.get_parameter(piece.name).shape for piece in job.state.shard.pieces)


@pytest.mark.parametrize(("name", "stage"), [("OwnEngine", 1), ("OwnZero", 3)])
def test_a_sharding_with_only_build_trains_as_before(name, stage):
    keys = {"optimizer": "sgd", "train.steps": 2, "sharding.group_size": 2, "sharding.stage": stage}
    result = train(4, keys | {"sharding._target_": f"{__name__}.{name}"}, shapes)
    assert_same_run(result, reference(keys))
    assert result.seen is True and ("mine" in result.summary) == (name == "OwnZero")
