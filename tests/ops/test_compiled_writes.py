"""Compiled blocks write their Linears' gradients straight into the buckets."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from gacc.ops import compiled
from tests.ops.scratch import DEVICE
from tests.ops.test_direct import Sink
from tests.ranks import train
from tests.reference import assert_same_run, reference
from tests.toys import WIDTH, Block


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(3))).to(DEVICE)


@pytest.fixture
def written(monkeypatch):
    """Compiled blocks, their sinks, and what counts the graphs."""
    model, counter = blocks(), CompileCounterWithBackend("inductor" if DEVICE.type == "cuda" else "aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    torch.compiler.reset()
    sinks = {id(p): Sink(p) for p in model.parameters()}
    for block in model:
        block.forward = compiled.CompiledForward(block)
    for module in model.modules():
        compiled.install(module, sinks)
    return model, sinks, counter


def loss(model):
    x = torch.linspace(-1, 2, 6 * WIDTH, device=DEVICE).view(2, 3, WIDTH).requires_grad_()
    return model(x).sin().sum(), x


def gradients(model, sinks):
    return {name: p.grad if "norm" in name else sinks[id(p)].out for name, p in model.named_parameters()}


def test_all_blocks_share_a_graph_and_write_what_autograd_gives(written):
    (model, sinks, counter), plain, hooked = written, blocks(), []
    model[1].up.weight.register_post_accumulate_grad_hook(lambda p: hooked.append(sinks[id(p)].out.clone()))
    for each in (model, plain, model, plain):
        loss(each)[0].backward()
    torch.testing.assert_close(gradients(model, sinks), {name: p.grad for name, p in plain.named_parameters()})
    assert model[1].up.weight.grad is None
    assert len(hooked) == 2
    assert hooked[1].equal(sinks[id(model[1].up.weight)].out)
    assert counter.frame_count == 1


def test_another_backward_gets_ordinary_gradients_and_leaves_nothing_behind(written, monkeypatch):
    (model, sinks, _), plain = written, blocks()
    with monkeypatch.context() as closed:
        closed.setattr(Sink, "is_open", lambda _: False)
        torch.testing.assert_close(*(torch.autograd.grad(loss(m)[0], [*m.parameters()]) for m in (model, plain)))
        later = loss(model)[0]
        torch.autograd.grad(*loss(model))
    assert all(sink.fresh for sink in sinks.values())
    later.backward()
    loss(plain)[0].backward()
    assert model[0].up.weight.grad is None
    torch.testing.assert_close(gradients(model, sinks), {name: p.grad for name, p in plain.named_parameters()})


def test_a_copy_of_such_a_layer_is_an_ordinary_one(written):
    model, sinks, _ = written
    for layer in (copy.deepcopy(model[0].up), pickle.loads(pickle.dumps(model[0].up))):
        layer(torch.ones(2, WIDTH, device=DEVICE)).sum().backward()
        assert layer.weight.grad is not None
    assert all(sink.fresh for sink in sinks.values())


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return (self.layer(x) + self.layer(x)).tanh()


@pytest.mark.slow
def test_two_equal_calls_of_a_layer_both_write_and_show_no_anomaly():
    plain = Twice().to(DEVICE)
    block = copy.deepcopy(plain)
    sinks = {id(p): Sink(p) for p in block.parameters()}
    block.forward = compiled.CompiledForward(block)
    compiled.install(block.layer, sinks)
    with torch.autograd.set_detect_anomaly(True):
        for each in (block, plain):
            loss(each)[0].backward()
    torch.testing.assert_close(gradients(block, sinks), {name: p.grad for name, p in plain.named_parameters()})


def with_the_quick_back_end(job):
    """Blocks compile at their first call, so this comes in time. Inductor takes ten times as long."""
    torch.compiler.set_stance(force_backend="aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "watch"),
    [
        ({"sharding.stage": 3, "activation_checkpointing": True}, None),
        ({"sharding.stage": 2, "task._target_": "tests.toys.Hooked"}, with_the_quick_back_end),
    ],
    ids=["stage 3", "odd weights"],
)
def test_a_compiled_run_equals_plain_pytorch(keys, watch):
    keys = keys | {"accumulation.steps": 2, "batch.size": 8, "bucket.size_mb": 1e-4, "train.steps": 3}
    assert_same_run(train(2, keys | {"compile": True}, watch), reference(keys), 1e-4)
