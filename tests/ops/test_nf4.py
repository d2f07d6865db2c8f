"""The NF4 format against `bitsandbytes`, and the layers on it against their formulas."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gacc.ops import fused, nf4, nf4_reads
from gacc.ops.kernels import nf4 as kernel
from tests.ops.scratch import DEVICE
from tests.ops.test_fused import randn

DTYPES = torch.float32, torch.bfloat16, torch.float16
each_mode = pytest.mark.parametrize("mode", ["plain", "reference", "kernels"])


@pytest.fixture(autouse=True)
def _several_tiles_and_programs(monkeypatch):
    monkeypatch.setattr(nf4, "CPU_TILE", 5)
    monkeypatch.setattr(nf4, "GPU_TILE", 5)
    monkeypatch.setattr(kernel, "WORDS", 128)


def awkward(count):
    """Values with a block of zeros, tiny and huge blocks, and each midpoint between two levels."""
    values = torch.randn(count, generator=torch.Generator().manual_seed(count))
    levels = torch.tensor(nf4.LEVELS)
    values[:64] = 0
    values[64:128] *= 1e-40
    values[128:192] *= 1e4
    values[192:256] = F.pad(torch.cat([levels, (levels[1:] + levels[:-1]) / 2]), (0, 33))
    return values


def weight_of(values, dtype=torch.float32):
    return nf4.Weight(*nf4.quantise(values.flatten()), tuple(values.shape), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_codes_scales_and_values_are_those_of_bitsandbytes(dtype):
    theirs = pytest.importorskip("bitsandbytes.functional")
    for count in 64 * 1000, 64 * 7 + 10:
        values = awkward(count).to(dtype)
        packed, state = theirs.quantize_4bit(values.view(2, -1), quant_type="nf4", blocksize=64)
        codes, scales = nf4.quantise(values.to(DEVICE))
        assert codes.flatten()[: packed.numel()].cpu().equal(packed.flatten())
        assert scales.flatten().cpu().equal(state.absmax)
    values = awkward(64 * 1000).to(dtype)
    expected = theirs.dequantize_4bit(*theirs.quantize_4bit(values.float().view(2, -1), quant_type="nf4")).flatten()
    assert nf4.round_(values.float()).equal(expected)


def test_each_value_gets_the_nearest_level_and_slices_equal_the_whole():
    values = randn(64 * 9).float()
    codes, scales = nf4.quantise(values)
    candidates = scales[..., None] * torch.tensor(nf4.LEVELS, device=DEVICE)
    nearest = (candidates - values.view(-1, 64, 1)).abs().argmin(-1)
    assert nf4.dequantise(codes, scales, torch.float32).equal(candidates[:, 0].gather(1, nearest))
    assert codes.nbytes + scales.nbytes == len(values) * 4.5 / 8
    assert torch.cat([nf4.quantise(part)[0] for part in values.split(64 * 4)]).equal(codes)
    rounded = nf4.round_(values.clone())
    assert nf4.round_(rounded.clone()).equal(rounded)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_kernel_and_both_references_give_the_same_bits(dtype):
    codes, scales = nf4.quantise(awkward(64 * 37 + 3).to(DEVICE))
    expected = nf4.dequantise_plainly(codes, scales, dtype)
    assert nf4.dequantise(codes, scales, dtype).equal(expected)
    assert kernel.dequantise(codes, scales, dtype).equal(expected)


def derivatives(function, x, *leaves):
    """The output, and its first and second derivatives."""
    out = function(x)
    first = torch.autograd.grad(out.tanh().sum(), [x, *leaves], create_graph=True)
    return [out, *first, *torch.autograd.grad(sum(each.square().sum() for each in first), [x, *leaves])]


@each_mode
@pytest.mark.parametrize("is_transposed", [False, True])
def test_linear_layers_equal_those_on_the_dequantised_weight(mode, is_transposed):
    stored = randn(*((11, 13) if is_transposed else (13, 11))).float() / 4
    weight, plain = weight_of(stored), nf4.round_(stored.clone())
    if is_transposed:
        weight, plain = weight.t(), plain.t()
    x, bias = randn(2, 3, 11).float().requires_grad_(), randn(13).float()
    down, up = nn.Linear(11, 2, bias=False, device=DEVICE), nn.Linear(2, 13, bias=False, device=DEVICE)
    with fused.using(mode):
        frozen = derivatives(lambda x: fused.frozen_linear(x, weight, bias), x)
        adapted = derivatives(lambda x: fused.adapted_linear(x, weight, bias, down, up, 2.0), x, down.weight, up.weight)
    torch.testing.assert_close(frozen, derivatives(lambda x: F.linear(x, plain, bias), x), rtol=1e-4, atol=1e-4)
    expected = derivatives(lambda x: F.linear(x, plain, bias) + 2 * up(down(x)), x, down.weight, up.weight)
    torch.testing.assert_close(adapted, expected, rtol=1e-4, atol=1e-4)


class Counting:
    """The reference pass, which notes the size of each result and whether it still has memory."""

    def __init__(self):
        self.blocks, self.results = [], []

    def __call__(self, codes, scales, dtype):
        out = nf4.dequantise(codes, scales, dtype)
        self.blocks.append(len(codes))
        self.results.append(weakref.ref(out.untyped_storage()))
        return out

    def keeps_none(self):
        gc.collect(0)
        return all(result() is None for result in self.results)


def test_a_layer_dequantises_once_in_each_direction_and_keeps_neither():
    weight, run = weight_of(randn(16, 16).float()), Counting()
    down, up = nn.Linear(16, 2, bias=False, device=DEVICE), nn.Linear(2, 16, bias=False, device=DEVICE)
    with fused.using("reference", fused.References(dequantise_for_product=run)):
        hidden = fused.adapted_linear(randn(3, 16).float(), weight, None, down, up, 1.0)
        hidden = fused.adapted_linear(hidden, weight, None, down, up, 1.0)
        loss = fused.frozen_linear(hidden, weight, None).sum()
    assert len(run.blocks) == 3 and run.keeps_none()
    loss.backward()
    assert len(run.blocks) == 5 and run.keeps_none()  # The first layer's input needs no gradient.


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_loop_over_experts_dequantises_each_once_and_keeps_none(recomputes):
    stack = randn(4, 24, 8).float()
    weight, plain, run = weight_of(stack), nf4.round_(stack.clone()), Counting()
    x = randn(3, 8).float().requires_grad_()

    def experts(x, read):
        return sum((x @ read()[index, 1:].t()).tanh() for index in (3, 0, 1))

    def quantised(x):
        with nf4_reads.keeping_none():
            return experts(x, lambda: nf4_reads.read(weight, run))

    out = checkpoint(quantised, x, use_reentrant=False) if recomputes else quantised(x)
    assert run.blocks == [12] and run.keeps_none()
    expected = experts(x, lambda: plain)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), torch.autograd.grad(expected.sum(), x))
    assert sorted(run.blocks) == [3, 3, 3, 12] + [12] * recomputes and run.keeps_none()


def test_a_change_of_a_saved_tensor_is_still_an_error():
    with nf4_reads.keeping_none():
        out = torch.ones(2, requires_grad=True).exp()
    out += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.slow
def test_a_compiled_layer_keeps_no_float_weight():
    stored = randn(40, 48).float()
    weight, x, saved = weight_of(stored), randn(3, 48).float().requires_grad_(), []
    layer = torch.compile(lambda x: fused.frozen_linear(x.sin(), weight, None).tanh(), fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        out = layer(x)
    assert max(tensor.nbytes for tensor in saved) == weight.codes.nbytes
    expected = F.linear(x.sin(), nf4.round_(stored)).tanh()
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, expected)), rtol=1e-3, atol=1e-3)
