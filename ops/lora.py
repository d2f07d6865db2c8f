"""A frozen linear layer with a low-rank adapter, y = x Wᵀ + b + scale dropout(x) Aᵀ Bᵀ, as one autograd node.

The adapter's products add into the layer's own results, so neither direction makes a second tensor of the input's or
the output's size. The gradients of A and B go straight to their buckets. With dropout, backward drops the input again,
so neither a mask nor a dropped copy waits for it.
"""

from typing import Any

import torch
from torch import Tensor

from gacc.ops import direct
from gacc.ops.dropout import Dropout, Mask, Pass


def _scaled_product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return a.new_empty(len(a), b.shape[1]).addmm_(a, b, beta=0, alpha=scale)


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
        mask: Mask | None,
        drop: Pass,
    ) -> Tensor:
        low = _scaled_product(x if mask is None else drop(x, mask, None), a.t(), scale)
        out = direct.project(x, weight, bias, x.new_empty(len(x), len(weight))).addmm_(low, b.t())
        ctx.save_for_backward(x, *map(Tensor.detach, (weight, a, b)), low)  # As in `direct.Linears`.
        ctx.parameters = weight, a, b
        ctx.scale, ctx.sinks, ctx.mask, ctx.drop = scale, sinks, mask, drop
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        if torch.is_grad_enabled():
            weight, a, b = ctx.parameters
        grad_low = _scaled_product(grad, b, ctx.scale)
        grad_x = grad @ weight if ctx.needs_input_grad[0] else None
        if ctx.mask is not None:
            x = Dropout.apply(x, ctx.mask, None, ctx.drop)
            grad_x = None if grad_x is None else Dropout.apply(grad_low @ a, ctx.mask, grad_x, ctx.drop)
        elif grad_x is not None:
            grad_x.addmm_(grad_low, a)
        if torch.is_grad_enabled():  # A second derivative must see how `low` came about.
            low = x @ a.t() * ctx.scale
        grad_b = direct.product_gradient(ctx.sinks[1], grad.t(), low)
        grad_a = direct.product_gradient(ctx.sinks[0], grad_low.t(), x)
        return grad_x, None, None, grad_a, grad_b, None, None, None, None
