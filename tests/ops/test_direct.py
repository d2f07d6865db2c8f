import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from gacc.ops import direct, linear
from tests.ops.scratch import DEVICE


class Sink:
    def __init__(self, parameter, dtype=torch.float32):
        self.parameter, self.fresh = parameter, True
        self.out = torch.full_like(parameter, torch.nan, dtype=dtype)

    def is_open(self):
        return True

    def destination(self):
        fresh, self.fresh = self.fresh, False
        return self.out, fresh


def tied_model(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 6, padding_idx=3), nn.Linear(6, 6), nn.ReLU(True), nn.Linear(6, 50))
    model[3].weight = model[0].weight
    return model.to(DEVICE, dtype)


def install(model, dtype=torch.float32):
    sinks = {id(p): Sink(p, dtype) for p in model.parameters()}
    for module in model:
        direct.install(module, sinks)
    return list(sinks.values())


IDS = torch.arange(8, device=DEVICE).view(2, 4)


@pytest.mark.parametrize("bucket", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_two_backward_passes_add_up_to_what_autograd_gives(dtype, bucket):
    plain, model = tied_model(), tied_model(dtype)
    sinks = install(model, bucket)
    for each in (plain, model, plain, model):
        each(IDS).float().square().mean().backward()
    tolerance = 1e-6 if dtype == bucket == torch.float32 else 3e-2
    for sink, parameter in zip(sinks, plain.parameters(), strict=True):
        assert sink.parameter.grad is None
        assert (sink.out.float() - parameter.grad).norm() <= tolerance * parameter.grad.norm()


@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_wide_enough_to_go_by_strips_gives_the_same_output(bias):
    model = nn.Sequential(nn.Linear(6, 4 * linear.STRIP + 3, bias)).to(DEVICE)
    x = torch.randn(2, 3, 6, device=DEVICE)
    expected = model(x)
    install(model)
    torch.testing.assert_close(model(x), expected)


def test_no_temporary_as_large_as_a_weight_exists():
    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not func._schema.is_mutable and not func.is_view:
                sizes.append(result.numel())
            return result

    model, sizes = tied_model(), []
    install(model)
    loss = model(IDS).sum()
    with Allocations():
        loss.backward()
    assert sizes
    assert not {300, 36} & set(sizes)


def test_the_hook_fires_once_after_the_last_use_of_a_tied_checkpointed_weight():
    model, seen = tied_model(), []
    sink = install(model)[0]
    sink.parameter.register_post_accumulate_grad_hook(lambda _: seen.append(sink.out.clone()))
    checkpoint(model[1:], model[0](IDS), use_reentrant=False).sum().backward()
    assert len(seen) == 1
    assert seen[0].equal(sink.out)


def test_a_copy_of_the_model_is_an_ordinary_model():
    model = tied_model()
    sinks = install(model)
    copied = copy.deepcopy(model)
    copied(IDS).sum().backward()
    assert all(p.grad is not None for p in copied.parameters())
    assert all(sink.fresh for sink in sinks)
