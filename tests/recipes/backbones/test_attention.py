"""Packed attention against each sequence alone, under a whole mask."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from gacc.recipes.backbones import attention
from gacc.recipes.backbones.attention import Packing, Visibility, attend
from tests.ranks import DEVICE

LENGTHS = [7, 1, 19, 5]


def packed(tensors, window, scale=0.3):
    device = tensors[0].device
    bounds = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32, device=device)
    return attend(*tensors, Visibility.of(tensors[0], Packing(LENGTHS, bounds, None), window), 0.0, scale)


def masked(query, key, value, bounds, reach, scale):
    """On [tokens, heads, width]. A query sees `reach` earlier keys, or with -1 all of its sequence's."""
    places = torch.arange(len(query), device=query.device)
    owner, back = torch.bucketize(places, bounds, right=True), places[:, None] - places
    seen = (owner[:, None] == owner) & (back >= 0) & ((back <= reach) | (reach < 0))
    query, key, value = (x.float().transpose(0, 1) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, seen, scale=scale, enable_gqa=True).transpose(0, 1)


def inputs(dtype=torch.float32, device=DEVICE):
    return [
        torch.randn(1, sum(LENGTHS), heads, 16, dtype=dtype, device=device, requires_grad=True) for heads in (6, 2, 2)
    ]


def assert_as_masked(tensors, window, tolerance):
    bounds = torch.tensor([0, *itertools.accumulate(LENGTHS)], device=DEVICE)
    expected = masked(*(x[0] for x in tensors), bounds, (window or 0) - 1, 0.3)[None]
    weights = torch.randn_like(expected)
    ours, theirs = (
        [out.float(), *torch.autograd.grad((out * weights).sum(), tensors)]
        for out in (packed(tensors, window), expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("window", [None, 1, 5, 19])
def test_a_sequence_at_a_time(window):
    assert_as_masked(inputs(), window, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 1, 5])
def test_the_variable_length_kernel(window):
    tensors = inputs(torch.bfloat16)
    assert attention._has_varlen_kernel(*tensors)
    assert_as_masked(tensors, window, 5e-2)


@pytest.mark.parametrize("window", [None, 1, 5])
def test_the_kernel_is_asked_for_the_right_keys(window, monkeypatch):
    def kernel(query, key, value, bounds, key_bounds, longest, longest_keys, *, scale, window_size):
        assert bounds is key_bounds and longest == longest_keys == 19 and window_size[1] == 0
        return masked(query, key, value, bounds, window_size[0], scale)

    monkeypatch.setattr(attention, "_has_varlen_kernel", lambda *_: True)
    monkeypatch.setattr(attention, "_varlen_kernel", lambda: kernel)
    assert_as_masked(inputs(), window, 1e-5)


def test_torch_takes_that_call_on_a_fake_gpu_with_no_host_sync(monkeypatch):
    monkeypatch.setattr(attention, "_has_grouped_kernel", lambda *_: True)
    monkeypatch.setattr(attention, "_rows", None)
    with FakeTensorMode(), torch.no_grad():
        assert packed(tensors := inputs(torch.bfloat16, "cuda"), 5).shape == tensors[0].shape
