"""Dropout whose mask is a function of keys, so that backward makes it again and none is stored.

Each row of a tensor has a random odd 32-bit key, and so has each column. An element is dropped if the product of its
two keys, wrapped to 32 bits, is among the lowest `rate` of all values. That is multiply-shift hashing: one
multiplication and one comparison, which give the same bits in torch and in a kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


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
"""From a tensor, its mask and perhaps a residual of its shape, to the dropped tensor or its sum with the residual."""


def plain(x: Tensor, mask: Mask, residual: Tensor | None = None) -> Tensor:
    dropped = (x * mask.factors()).to(x.dtype)
    return dropped if residual is None else residual + dropped


def _in_place(x: Tensor, mask: Mask, residual: Tensor | None) -> Tensor:
    """`plain`, in the memory of the factors."""
    dropped = mask.factors().to(torch.promote_types(x.dtype, torch.float32)).mul_(x).to(x.dtype)
    if residual is None:
        return dropped
    return dropped.add_(residual) if residual.dtype == x.dtype else residual + dropped


REFERENCE: Pass = _in_place


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask, residual: Tensor | None, run: Pass) -> Tensor:
        ctx.mask, ctx.run, ctx.dtype = mask, run, x.dtype
        return run(x, mask, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = _again(grad.to(ctx.dtype), ctx, None) if ctx.needs_input_grad[0] else None
        return grad_x, None, grad if ctx.needs_input_grad[2] else None, None

    @staticmethod
    def jvp(ctx: Any, x: Tensor, _: None, residual: Tensor | None, __: None) -> Tensor:
        return _again(x, ctx, residual)


def _again(x: Tensor, ctx: Any, residual: Tensor | None) -> Tensor:
    """The forward's mask on a derivative. Several at once, as for a Jacobian, have no memory for a kernel to read."""
    if torch._C._are_functorch_transforms_active() or torch._C._functorch.is_legacy_batchedtensor(x):
        return plain(x, ctx.mask, residual)
    out: Tensor = Dropout.apply(x, ctx.mask, residual, ctx.run)
    return out
