import copy
import pickle

import pytest
import torch
from torch import nn

from gacc.launcher.engine.guarded import Guard


def guarded(is_sharded):
    """A parameter that is NaN until its guard fetches it, and the list of the guard's calls."""
    parameter = nn.Parameter(torch.full((2,), torch.nan))
    memory = parameter.data
    calls = []

    def fetch():
        calls.append("fetch")
        memory.fill_(1)
        guard.lift()

    guard = Guard([parameter], fetch, shards={} if is_sharded else None)
    guard.engage()
    return parameter, calls


READS = {
    "method": lambda p: p.clone(),
    "list": lambda p: torch.stack([p, p])[1],
    "keyword": lambda p: torch.add(torch.zeros(2), other=p),
    "data": lambda p: p.data,
    "deepcopy": copy.deepcopy,
    "pickle": lambda p: pickle.loads(pickle.dumps(p)),
}


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("read", READS)
def test_a_read_fetches_the_values_once_and_leaves_an_ordinary_parameter(read, is_sharded):
    parameter, calls = guarded(is_sharded)
    result = READS[read](parameter)
    assert result.tolist() == [1, 1] and calls == ["fetch"]
    assert type(parameter) is nn.Parameter and vars(parameter) == vars(result) == {}


def test_asking_for_a_shape_gathers_nothing():
    parameter, calls = guarded(is_sharded=True)
    assert (parameter.shape, parameter.numel(), calls) == ((2,), 2, [])


def test_one_call_may_read_a_sharded_parameter_and_one_that_travels():
    sharded, _ = guarded(is_sharded=True)
    travelling, _ = guarded(is_sharded=False)
    results = []
    sharded.guard.after_read = results.append
    total = travelling + sharded
    assert total.tolist() == [2, 2] and results[0] is total
