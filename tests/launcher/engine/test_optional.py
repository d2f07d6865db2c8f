"""The optional parts of an engine or an optimizer count also when a wrapper passes them on, as a pipeline's does."""

from types import SimpleNamespace

import pytest
import torch

from gacc.launcher.engine import optional
from gacc.ops.layout import TensorSpec
from gacc.ops.optimizers import Muon, moments_of, whole_costs

PARTS = {
    "begin_update": optional.BeginsUpdates,
    "watch": optional.WatchesWeights,
    "keep_changes": optional.KeepsChanges,
    "loans": optional.LendsWeights,
    "strangers": optional.FindsStrangers,
}


class Wrapper:
    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return getattr(self._inner, name)


@pytest.mark.parametrize("name", PARTS)
def test_a_wrapped_engine_has_the_parts_of_the_one_inside(name):
    engine = Wrapper(SimpleNamespace(**{name: print}))
    assert [part for part in PARTS.values() if optional.has_part(engine, part)] == [PARTS[name]]
    with pytest.raises(TypeError):  # Its answer would depend on the version of Python.
        isinstance(engine, PARTS[name])


def test_a_wrapped_optimizer_keeps_its_optional_methods():
    matrix = TensorSpec("matrix", (2, 3), torch.float32, in_block=True)
    assert moments_of(Wrapper(Muon()), matrix) == ("momentum",)
    assert list(whole_costs(Wrapper(Muon()), [matrix])) == [matrix]
