"""The layers that take the place of several: a Linear with its GELU, and Linears on one input."""

import pytest
import torch
from torch import nn

from gacc.ops import direct, fused
from gacc.ops.kernels import bias_gelu
from tests.ops.scratch import DEVICE
from tests.ops.test_direct import Sink
from tests.ops.test_fused import assert_near, randn


def run(layer, mode, dtype, widths, hook=None):
    """The outputs of `layer(x, *linears)`, and the gradients of the input and the parameters."""
    torch.manual_seed(0)
    linears = nn.ModuleList(nn.Linear(8, width, bias=width > 5) for width in widths).to(DEVICE, dtype)
    x, sinks = (3 * randn(3, 7, 8)).to(dtype).requires_grad_(), {id(p): Sink(p) for p in linears.parameters()}
    for each in linears if mode != "plain" else ():
        direct.install(each, sinks)
    if hook:
        linears[0].register_forward_hook(hook)
    with fused.using(mode):
        outs = layer(x, *linears)
    sum((out * randn(*out.shape)).sum() for out in outs).backward()
    nodes = {out.grad_fn.name() for out in outs}
    return [*outs, x.grad, *(p.grad if mode == "plain" else sinks[id(p)].out for p in linears.parameters())], nodes


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_bias_and_gelu_equal_float64_in_both_directions(monkeypatch, dtype, approximate):
    for name, value in {"BLOCK": 16, "ROWS": 8, "BACKWARD_PROGRAMS": 2}.items():
        monkeypatch.setattr(bias_gelu, name, value)

    def layer(x, linear):
        return [fused.linear_gelu(x, linear, approximate)]

    actual, nodes = run(layer, "kernels", dtype, [21])
    assert nodes == {"BiasGeluBackward"}
    assert_near(actual, run(layer, "plain", torch.float64, [21])[0], dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_linears_on_one_input_are_one_node(dtype):
    actual, nodes = run(fused.linears, "reference", dtype, [12, 4, 6])
    assert nodes == {"LinearsBackward"}
    assert_near(actual, run(fused.linears, "plain", torch.float64, [12, 4, 6])[0], dtype)


@pytest.mark.parametrize("layer", [fused.linears, lambda x, linear: [fused.linear_gelu(x, linear)]])
def test_a_hook_on_a_layer_still_runs(layer):
    actual, expected = (
        run(layer, mode, dtype, [12], lambda _, __, out: 2 * out)[0]
        for mode, dtype in (("kernels", torch.float32), ("plain", torch.float64))
    )
    assert_near(actual, expected, torch.float32)
