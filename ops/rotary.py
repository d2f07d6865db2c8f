"""Rotary positions: element i of a head and element i + width / 2 turn together, in fp32.

Backward turns the gradients the other way, so it keeps only the table of angles.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Turn = Callable[[Tensor, Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]
"""Takes contiguous queries, keys, cosines and sines, and 1 or -1 for the direction. Returns the first two, turned."""


def plain(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    halves = x.unflatten(-1, (2, -1))
    sin = sin.unsqueeze(-2)
    out = x * torch.cat([cos, cos], -1).unsqueeze(-2)
    low, high = out.chunk(2, -1)
    low.addcmul_(halves[..., 1, :], sin, value=-direction)
    high.addcmul_(halves[..., 0, :], sin, value=direction)
    return out.to(x.dtype)


def _turn(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    return _turned(query, cos, sin, direction), _turned(key, cos, sin, direction)


REFERENCE: Turn = _turn


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, turn: Turn) -> tuple[Tensor, Tensor]:
        cos, sin = cos.contiguous(), sin.contiguous()
        ctx.save_for_backward(cos, sin)
        ctx.turn = turn
        ctx.calls_no_backward = True  # The engine takes any other node that keeps a function for a checkpoint.
        return turn(query.contiguous(), key.contiguous(), cos, sin, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        grad_query, grad_key = ctx.turn(grad_query.contiguous(), grad_key.contiguous(), cos, sin, -1)
        return grad_query, grad_key, None, None, None
