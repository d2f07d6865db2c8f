"""SwiGLU, `silu(gate) * up`. Backward keeps only the two inputs, and works the activation out again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Passes(NamedTuple):
    """The layer's two directions, on contiguous tensors of one shape and dtype."""

    forward: Callable[[Tensor, Tensor], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    """Takes the output's gradient, `gate` and `up`, and returns the gradients of those two."""


def _forward(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def _backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate = torch.ops.aten.silu_backward(grad, gate).mul_(up)
    grad_up = F.silu(gate).mul_(grad)
    return grad_gate, grad_up


REFERENCE = Passes(_forward, _backward)


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, passes: Passes) -> Tensor:
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        ctx.passes = passes
        return passes.forward(gate, up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = ctx.passes.backward(grad.contiguous(), gate, up)
        return grad_gate, grad_up, None
