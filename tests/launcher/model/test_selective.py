"""A selective block's second run takes its products from the first, and the gradients stay the same."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gacc.launcher.model import blocks
from tests.activations import Products


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.body, self.cache = nn.Linear(8, 8), nn.Linear(8, 8), body, None

    def forward(self, x):
        return self.body(self, x).sin()


def plain(block, x):
    return block.b(block.a(x).tanh())


def in_place(block, x):
    return block.b(block.a(x).mul_(2).relu_())


def unseen_by_torch(block, x):
    """As a kernel changes its input."""
    y = block.a(x)
    y.detach().numpy()[...] *= 2
    return block.b(y)


def into_given_memory(block, x):
    rows = x.detach().flatten(0, 1)
    scale = torch.mm(rows, torch.ones(8, 8), out=torch.empty(10, 8)).addmm_(rows, torch.eye(8))
    return block.a(x) * scale.view_as(x)


def attention(block, x):
    query, key = block.a(x)[:, None], block.b(x)[:, None]
    return F.scaled_dot_product_attention(query, key, key, is_causal=True)[:, 0] + (x @ x.mT) @ x


def inner_gradient(block, x):
    y = block.a(x).tanh()
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return block.b(y) * slope


def cached_at_first(block, x):
    if block.cache is None:
        block.cache = torch.ones(8, 3) @ torch.ones(3, 8)
    return plain(block, x) + block.cache[0]


def scaled_by_its_first_batch(block, x):
    """The product that the second run skips has the shapes of the next."""
    if block.cache is None:
        with torch.no_grad():
            block.cache = block.b(x).std()
    return plain(block, x) / block.cache


def into_empty_memory(block, x):
    return block.a(x) * torch.mm(torch.eye(8), torch.ones(8, 8), out=torch.empty(0))[0]


def gradients(block, times=1):
    x = torch.linspace(-1, 1, 80).view(2, 5, 8).requires_grad_()
    with Products() as counted:
        loss = block(x).sum()
        for _ in range(times):
            loss.backward(retain_graph=True)
    return [x.grad, *(p.grad for p in block.parameters())], counted.calls


def twins(body):
    block = Block(body)
    selective = copy.deepcopy(block)
    blocks.wrap(selective, [selective], compiled=False, recomputed="selective")
    return block, selective


@pytest.mark.parametrize("body", [plain, in_place, unseen_by_torch, into_given_memory, into_empty_memory, attention])
def test_no_product_runs_again(body):
    (expected, once), (actual, calls) = map(gradients, twins(body))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert calls == once


@pytest.mark.parametrize(
    ("body", "times"), [(plain, 2), (inner_gradient, 1), (cached_at_first, 1), (scaled_by_its_first_batch, 1)]
)
def test_a_run_that_the_kept_results_do_not_fit_computes_its_own(body, times):
    expected, actual = (gradients(block, times)[0] for block in twins(body))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu_dropout_after_a_kept_attention_draws_the_same(dtype):
    def body(block, x):
        query = block.a(x)[:, None]
        return block.b(F.dropout(F.scaled_dot_product_attention(query, query, query, dropout_p=0.3)[:, 0]))

    found = []
    for block in twins(body):
        torch.manual_seed(0)
        x = torch.randn(2, 64, 8, device="cuda", dtype=dtype, requires_grad=True)
        with Products() as counted:
            block.to("cuda", dtype)(x).sum().backward()
        found.append((x.grad, counted.calls))
    torch.testing.assert_close(found[1][0], found[0][0])
    assert found[1][1] == found[0][1]
