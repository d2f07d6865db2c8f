"""Grouped linear layers and the experts' SwiGLU. Each is compared with its formula in float64."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gacc.ops import backends, direct, dropout, fused, nf4
from gacc.ops.grouped import Routing
from gacc.ops.kernels import grouped, weighted_swiglu
from tests.ops.scratch import DEVICE
from tests.ops.test_fused import randn

FP32, BF16, FP16, FP64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
TOKENS, EXPERTS, IDLE = 21, 5, [0, 3]
each_mode = pytest.mark.parametrize("mode", ["plain", "reference", "kernels"])


@pytest.fixture(autouse=True)
def _several_programs(monkeypatch):
    monkeypatch.setattr(grouped, "TILE_BYTES", 64)
    monkeypatch.setattr(weighted_swiglu, "ROWS", 8)
    monkeypatch.setattr(weighted_swiglu, "COLUMNS", 16)


def choices():
    """Two experts for each token. One gets every token, and two get none."""
    second = torch.where(torch.arange(TOKENS) % 4 == 0, 1, 4)
    return torch.stack([torch.full_like(second, 2), second], 1).to(DEVICE)


def adapters_of(down, up):
    return SimpleNamespace(lora_A=SimpleNamespace(weight=down), lora_B=SimpleNamespace(weight=up), lora_scale=1.5)


def formula(x, weight, bias, down, up, routing, factors, first, transposed):
    dropped = x * factors
    if first:
        x, dropped = x[routing.tokens], dropped[routing.tokens]
    experts = routing.experts
    out = torch.einsum("si,sio->so" if transposed else "si,soi->so", x, weight[experts])
    out = out + 1.5 * torch.einsum("si,sri,sor->so", dropped, down[experts], up[experts])
    if first:
        return out + bias[experts]
    return out.new_zeros(TOKENS, out.size(1)).index_add(0, routing.tokens, out)


@each_mode
@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs", "first", "transposed", "rate"),
    [
        (FP32, 19, 13, True, False, 0),
        (FP32, 7, 18, False, True, 0.3),
        (BF16, 32, 16, True, True, 0.3),
        (FP16, 16, 24, False, False, 0),
        (FP64, 3, 1, True, False, 0),
    ],
    ids=str,
)
def test_grouped_linear(mode, dtype, inputs, outputs, first, transposed, rate):
    routing = Routing.of(choices(), EXPERTS)
    rows = TOKENS if first else 2 * TOKENS
    matrix = (inputs, outputs) if transposed else (outputs, inputs)
    shapes = (rows, inputs), (EXPERTS, *matrix), (EXPERTS, outputs), (EXPERTS, 3, inputs), (EXPERTS, outputs, 3)
    leaves = [(0.5 * randn(*shape)).to(dtype).requires_grad_() for shape in shapes]
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    seeds = torch.arange(2, device=DEVICE)
    mask = dropout.Mask(dropout.keys(seeds[0], rows), dropout.keys(seeds[1], inputs), rate) if rate else None

    x, weight, bias, down, up = leaves
    layer = fused.GroupedLayer(nn.Module(), weight, bias if first else None, transposed, adapters_of(down, up))
    with fused.using(mode):
        out = fused.grouped_linear(x, layer, routing, mask, takes_tokens=first, sums=not first)
    wanted = formula(*exact, routing, mask.factors() if rate else 1, first, transposed)
    slopes = randn(2, *out.shape)[1].to(dtype)
    gradients = torch.autograd.grad(out, leaves, slopes, materialize_grads=True)
    wanted_gradients = torch.autograd.grad(wanted, exact, slopes.double(), materialize_grads=True)

    for actual, expected in zip([out, *gradients], [wanted, *wanted_gradients], strict=True):
        assert actual.dtype == dtype
        assert (actual - expected).norm() <= 2 * max(torch.finfo(dtype).eps, 1e-6) * expected.norm()
    assert not any(gradient[IDLE].any() for gradient in gradients[1:])


class Bucket:
    """A sink in fp32, which starts as garbage."""

    def __init__(self, parameter):
        self.parameter = parameter
        self.values = torch.full_like(parameter, torch.nan, dtype=FP32)
        self.writes = 0

    def is_open(self):
        return True

    def destination(self):
        self.writes += 1
        return self.values, self.writes == 1


@pytest.mark.parametrize("mode", ["reference", "kernels"])
def test_gradients_add_up_in_their_sinks(mode):
    routing = Routing.of(choices(), EXPERTS)
    shapes = (EXPERTS, 12, 20), (EXPERTS, 12), (EXPERTS, 3, 20), (EXPERTS, 12, 3)
    parameters = [randn(*shape).to(BF16).requires_grad_() for shape in shapes]
    exact = [each.detach().double().requires_grad_() for each in parameters]
    sinks = {id(each): Bucket(each) for each in parameters}
    module = nn.Module()
    direct.install_for_experts(module, sinks)
    layer = fused.GroupedLayer(module, *parameters[:2], False, adapters_of(*parameters[2:]))
    for x, slopes in zip(randn(2, TOKENS, 20).to(BF16), randn(2, 2 * TOKENS, 12).to(BF16), strict=True):
        with fused.using(mode):
            fused.grouped_linear(x, layer, routing, takes_tokens=True).backward(slopes)
        formula(x.double(), *exact, routing, 1, True, False).backward(slopes.double())

    # The weight's and the bias's are never rounded to bf16. The adapters' go through a low-rank tensor that is.
    for parameter, wanted, tolerance in zip(parameters, exact, [1e-5, 1e-5, 1e-2, 1e-2], strict=True):
        gradient = sinks[id(parameter)].values
        assert parameter.grad is None and not gradient[IDLE].any()
        assert (gradient - wanted.grad).norm() <= tolerance * wanted.grad.norm()


@pytest.mark.gpu
@each_mode
@pytest.mark.parametrize("first", [True, False])
def test_the_tiles_of_a_real_size(monkeypatch, mode, first):
    monkeypatch.undo()
    routing = Routing.of(choices().repeat(40, 1), EXPERTS)
    x = randn(routing.token_count if first else len(routing.order), 2048).to(BF16).requires_grad_()
    weight = (randn(EXPERTS, 1536, 2048) / 45).to(BF16).requires_grad_()
    exact_x, exact_weight = (each.detach().double().requires_grad_() for each in (x, weight))
    module = nn.Module()
    sink = Bucket(weight)
    direct.install_for_experts(module, {id(weight): sink})
    with fused.using(mode):
        out = fused.grouped_linear(x, fused.GroupedLayer(module, weight), routing, takes_tokens=first, sums=not first)
    rows = exact_x[routing.tokens] if first else exact_x
    wanted = torch.cat([rows[part] @ exact_weight[expert].T for expert, part in routing.ranges()])
    wanted = wanted if first else routing.summed(wanted)
    slopes = randn(*out.shape).to(BF16)
    out.backward(slopes)
    wanted.backward(slopes.double())
    found = out, x.grad, sink.values if sink.writes else weight.grad
    for actual, expected in zip(found, (wanted, exact_x.grad, exact_weight.grad), strict=True):
        assert (actual - expected).norm() <= 0.01 * expected.norm()


@each_mode
def test_a_quantised_stack_is_not_kept(mode):
    routing = Routing.of(choices(), EXPERTS)
    values = nf4.round_(randn(EXPERTS, 11, 10).float())
    weight = nf4.Weight(*nf4.quantise(values.view(-1)), tuple(values.shape), FP32)
    x = randn(TOKENS, 10).float().requires_grad_()
    kept = []
    with fused.using(mode), torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        out = fused.grouped_linear(x, fused.GroupedLayer(nn.Module(), weight), routing, takes_tokens=True)
    wanted = torch.einsum("si,soi->so", x[routing.tokens], values[routing.experts])
    torch.testing.assert_close(out, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (out, wanted)))
    assert [(each.shape, each.dtype) for each in kept] == [(x.shape, FP32), (weight.codes.shape, torch.uint8)]


@each_mode
@pytest.mark.parametrize(("dtype", "width"), [(FP32, 37), (BF16, 32), (FP16, 5)], ids=str)
def test_weighted_swiglu(mode, dtype, width):
    leaves = [randn(TOKENS, 2 * width).to(dtype).requires_grad_(), randn(TOKENS).float().requires_grad_()]
    gate_up, weights = exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    with fused.using(mode):
        out = fused.weighted_swiglu(*leaves)
    wanted = F.silu(gate_up[:, :width]) * gate_up[:, width:] * weights[:, None]
    slopes = randn(2, TOKENS, width)[1].to(dtype)
    results = [out, *torch.autograd.grad(out, leaves, slopes)]
    for actual, expected in zip(results, [wanted, *torch.autograd.grad(wanted, exact, slopes.double())], strict=True):
        assert (actual - expected).norm() <= 2 * max(torch.finfo(dtype).eps, 1e-6) * expected.norm()
    assert out.dtype == dtype


def test_the_start_up_check_finds_a_wrong_kernel(monkeypatch):
    monkeypatch.undo()
    backends.check_experts(FP32, DEVICE)
    monkeypatch.setattr(grouped, "PASSES", grouped.PASSES._replace(add_gradient=lambda out, *_: out.zero_()))
    with pytest.raises(backends.BackendError, match="grouped products"):
        backends.check_experts(FP32, DEVICE)
