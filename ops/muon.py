"""Muon's arithmetic (Jordan et al., 2024), as `torch.optim.Muon` has it with `adjust_lr_fn="match_rms_adamw"`."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gacc.ops.link import Link
from gacc.ops.shard import Piece, Rule
from gacc.ops.torch_private import foreach_copy_, foreach_lerp_, foreach_mul_, foreach_sub_

MOMENTUM = "momentum"
_A, _B, _C = 3.4445, -4.775, 2.0315
"""The coefficients of the iteration: x becomes a x + (b g + c g g) x, where g is x times its transpose."""
_SMALLEST_NORM = 1e-7


def cost(shape: Sequence[int]) -> int:
    """The multiplications in one iteration on a matrix, or on a stack of them."""
    short, long = sorted(shape[-2:])
    return math.prod(shape[:-2]) * short * short * (2 * long + short)


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:
    """Newton-Schulz iterations on [..., rows, columns], which take each matrix's singular values to about 1.

    It overwrites its input. A tall matrix is multiplied from the right, which spares transposing it there and back.
    """
    shape = matrices.shape
    matrices = matrices.flatten(0, -3)
    # By rows first, since one fp32 sum over millions of elements is off by 0.1%.
    norms = torch.linalg.vector_norm(torch.linalg.vector_norm(matrices, dim=2, dtype=torch.float32), dim=1)
    x = matrices.div_(norms.clamp_(min=_SMALLEST_NORM)[:, None, None])
    is_tall = x.size(1) > x.size(2)
    for _ in range(steps):
        gram = x.mT @ x if is_tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        x = torch.baddbmm(x, x, factor, beta=_A) if is_tall else torch.baddbmm(x, factor, x, beta=_A)
    return x.view(shape)


def advance(link: Link, grad_scale: float, momentum: float, pieces: Sequence[Piece], out: Tensor) -> None:
    """Moves the pieces' momentum, and writes Nesterov's direction to `out`."""
    directions = torch.cat([piece.grad for piece in pieces]).float().mul_(grad_scale)
    by_piece = _split(directions, pieces)
    with link.lending([piece.moments[MOMENTUM] for piece in pieces]) as momenta:
        foreach_lerp_(momenta, by_piece, 1 - momentum)
        foreach_lerp_(by_piece, momenta, momentum)
    out.copy_(directions)


def descend(
    link: Link, rules: Mapping[str, Rule], lr: float, decay: float, pieces: Sequence[Piece], directions: Tensor
) -> None:
    """Decays the pieces' weights and steps them. The step has about the size of AdamW's, so one rate serves both."""
    decay_factors = []
    step_sizes = []
    for piece in pieces:
        assert piece.spec is not None
        rule = rules[piece.name]
        rate = lr * rule.lr_multiplier
        decay_factors.append(1 - rate * decay if rule.decays else 1.0)
        step_sizes.append(rate * 0.2 * math.sqrt(max(piece.spec.shape[-2:])))
    steps = _split(directions.float(), pieces)
    foreach_mul_(steps, step_sizes)
    with link.lending([piece.master for piece in pieces]) as masters:
        foreach_mul_(masters, decay_factors)
        foreach_sub_(masters, steps)
        working_copies = [piece.weight for piece in pieces if piece.weight is not None]
        if working_copies:
            copied = [master for piece, master in zip(pieces, masters, strict=True) if piece.weight is not None]
            foreach_copy_(working_copies, copied)


def _split(vector: Tensor, pieces: Sequence[Piece]) -> list[Tensor]:
    return list(vector.split([len(piece.master) for piece in pieces]))
