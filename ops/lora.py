"""A frozen linear layer with a low-rank adapter, y = x Wᵀ + b + scale x Aᵀ Bᵀ, as one autograd node.

The adapter's products add into the layer's own results, so neither direction makes a second tensor of the input's or
the output's size. The gradients of A and B go straight to their buckets.
"""

from typing import Any

import torch
from torch import Tensor

from gacc.ops import direct


def _gradient(sink: direct.Sink | None, a: Tensor, b: Tensor) -> Tensor | None:
    if sink is None or not sink.is_open():
        return a @ b
    direct.write_product(sink, a, b)
    return None


class AdaptedLinear(torch.autograd.Function):
    """Takes rows of inputs, and tensors of one dtype. `weight` and `bias` get no gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        scale: float,
        sinks: tuple[direct.Sink | None, direct.Sink | None],
    ) -> Tensor:
        low = torch.mm(x, a.t()).mul_(scale)
        ctx.save_for_backward(x, weight, a, b, low)
        ctx.scale, ctx.sinks = scale, sinks
        return direct.project(x, weight, bias, x.new_empty(len(x), len(weight))).addmm_(low, b.t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        grad_low = (grad @ b).mul_(ctx.scale)
        grad_x = (grad @ weight).addmm_(grad_low, a) if ctx.needs_input_grad[0] else None
        if torch.is_grad_enabled():  # A second derivative must see how `low` came about.
            low = x @ a.t() * ctx.scale
        grad_b, grad_a = _gradient(ctx.sinks[1], grad.t(), low), _gradient(ctx.sinks[0], grad_low.t(), x)
        return grad_x, None, None, grad_a, grad_b, None, None
