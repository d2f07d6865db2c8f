"""Attention as one fused call in each direction.

Forward is two products over the pairs of a query and a key, and backward four: the scores that a kernel works out again
are left out. Causal attention has only the pairs that it needs, and one under a mask has them all.
"""

from typing import Any

import torch
from torch import Tensor

from benchmarks.work.costs import size
from benchmarks.work.counter import Counter
from benchmarks.work.ledger import Work


class _Fused(torch.autograd.Function):
    """Takes tensors [..., heads, width]. Its results are contiguous in that order, as flash attention's are."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, pairs: int, counter: Counter) -> Tensor:
        out = query.new_empty(query.shape)
        ctx.inputs, ctx.counter = [x.detach() for x in (query, key, value)], counter
        ctx.flops, ctx.bytes = 4 * pairs * query.size(-2) * query.size(-1), size(query, key, value, mask, out)
        counter.ledger.add("attention", Work(ctx.flops, ctx.bytes, 1))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [x.new_empty(x.shape) for x in ctx.inputs]
        ctx.counter.ledger.add("attention_backward", Work(2 * ctx.flops, ctx.bytes + size(grad, grads), 1))
        return *grads, None, None, None


def dense(
    counter: Counter,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: object,
) -> Tensor:
    """Stands in for `F.scaled_dot_product_attention`."""
    queries = query.size(2)
    pairs = len(query) * (queries * (queries + 1) // 2 if is_causal else queries * key.size(2))
    return _Fused.apply(*(x.transpose(1, 2) for x in (query, key, value)), attn_mask, pairs, counter).transpose(1, 2)


def packed(counter: Counter, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, *_: Any, **__: Any) -> Tensor:
    """Stands in for a causal `varlen_attn`."""
    pairs = sum(length * (length + 1) // 2 for length in counter.value(bounds).diff().tolist())
    return _Fused.apply(query, key, value, None, pairs, counter)
