"""Dropout whose mask is a function of keys, so that backward makes it again and none is stored.

Each row of a tensor has a random odd 32-bit key, and so has each column. An element is dropped if the product of its
two keys, wrapped to 32 bits, is among the lowest `rate` of all values. That is multiply-shift hashing: one
multiplication and one comparison, which give the same bits in torch and in a kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gacc.ops.torch_private import in_func_transform, is_batched_gradient


def _mix(state: Tensor) -> Tensor:
    """SplitMix64's step, on int64 that wraps. The masks undo the sign of the shifts."""
    state = state + (0x9E3779B97F4A7C15 - 2**64)
    state = (state ^ ((state >> 30) & (2**34 - 1))) * (0xBF58476D1CE4E5B9 - 2**64)
    state = (state ^ ((state >> 27) & (2**37 - 1))) * (0x94D049BB133111EB - 2**64)
    return state ^ ((state >> 31) & (2**33 - 1))


def keys(seeds: Tensor, *coordinates: int | Tensor) -> Tensor:
    """An odd int32 hash of each int64 seed and its coordinates.

    An int adds a last dimension of that length, and a tensor is broadcast. A key does not depend on those lengths.
    """
    for each in coordinates:
        if isinstance(each, Tensor):
            seeds = _mix(seeds) ^ each
        else:
            seeds = _mix(seeds).unsqueeze(-1) ^ torch.arange(each, device=seeds.device)
    return ((_mix(seeds) >> 32) | 1).to(torch.int32)


class Mask(NamedTuple):
    """The mask of a tensor of the shape [*rows.shape, len(columns)]."""

    rows: Tensor
    columns: Tensor
    rate: float
    """Above 0 and below 1."""

    @property
    def threshold(self) -> int:
        """The lowest product that is kept."""
        return min(round(self.rate * 2**32), 2**32 - 1) - 2**31

    @property
    def scale(self) -> float:
        return 1 / (1 - self.rate)

    def factors(self) -> Tensor:
        """What each element is multiplied by, in fp32: 0 or `scale`."""
        return (self.rows.unsqueeze(-1) * self.columns).ge_(self.threshold).float().mul_(self.scale)

    def part(self, rows: slice, columns: slice) -> "Mask":
        """The mask of `tensor[..., rows, columns]`."""
        return Mask(self.rows[..., rows], self.columns[columns], self.rate)


Pass = Callable[[Tensor, Mask, Tensor | None], Tensor]
"""Takes a tensor, its mask, and a residual of its shape or None. Returns the dropped tensor plus the residual."""


def plain(x: Tensor, mask: Mask, residual: Tensor | None = None) -> Tensor:
    dropped = (x * mask.factors()).to(x.dtype)
    return dropped if residual is None else residual + dropped


def _reusing_factors(x: Tensor, mask: Mask, residual: Tensor | None) -> Tensor:
    """`plain`, with the result in the memory of the factors."""
    dropped = mask.factors().to(torch.promote_types(x.dtype, torch.float32)).mul_(x).to(x.dtype)
    if residual is None:
        return dropped
    return dropped.add_(residual) if residual.dtype == x.dtype else residual + dropped


REFERENCE: Pass = _reusing_factors


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask, residual: Tensor | None, drop: Pass) -> Tensor:
        ctx.mask = mask
        ctx.dtype = x.dtype
        ctx.drop = drop
        ctx.calls_no_backward = True  # The engine takes any other node that keeps a function for a checkpoint.
        return drop(x, mask, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_x, _, needs_residual, _ = ctx.needs_input_grad
        grad_x = _drop_derivative(ctx, grad.to(ctx.dtype), None) if needs_x else None
        grad_residual = grad if needs_residual else None
        return grad_x, None, grad_residual, None

    @staticmethod
    def jvp(ctx: Any, x: Tensor, _mask: None, residual: Tensor | None, _drop: None) -> Tensor:
        return _drop_derivative(ctx, x, residual)


def _drop_derivative(ctx: Any, x: Tensor, residual: Tensor | None) -> Tensor:
    """Applies the forward's mask to a derivative."""
    # A batch of derivatives, as for a Jacobian, has no memory of its own that a kernel could read.
    if in_func_transform() or is_batched_gradient(x):
        return plain(x, ctx.mask, residual)
    out: Tensor = Dropout.apply(x, ctx.mask, residual, ctx.drop)
    return out
