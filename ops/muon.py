"""Muon's arithmetic (Jordan et al., 2024), as `torch.optim.Muon` has it with `adjust_lr_fn="match_rms_adamw"`."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gacc.ops.shard import Piece, Rule

MOMENTUM = "momentum"
_A, _B, _C = 3.4445, -4.775, 2.0315
_SMALLEST_NORM = 1e-7


def cost(shape: Sequence[int]) -> int:
    """The multiplications in one iteration on a matrix."""
    short, long = sorted(shape)
    return short * short * (2 * long + short)


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:
    """Newton-Schulz iterations on [count, rows, columns], which take each matrix's singular values to about 1.

    It overwrites its input. A tall matrix is multiplied from the right, which spares transposing it there and back.
    """
    # By rows first, since one fp32 sum over millions of elements is off by 0.1%.
    norms = torch.linalg.vector_norm(torch.linalg.vector_norm(matrices, dim=2, dtype=torch.float32), dim=1)
    x = matrices.div_(norms.clamp_(min=_SMALLEST_NORM)[:, None, None])
    is_tall = x.size(1) > x.size(2)
    for _ in range(steps):
        gram = x.mT @ x if is_tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        x = torch.baddbmm(x, *((x, factor) if is_tall else (factor, x)), beta=_A)
    return x


def advance(grad_scale: float, momentum: float, pieces: Sequence[Piece], out: Tensor) -> None:
    """Moves the pieces' momentum, and writes Nesterov's direction to `out`."""
    directions = torch.cat([piece.grad for piece in pieces]).float().mul_(grad_scale)
    each, momenta = _split(directions, pieces), [piece.moments[MOMENTUM] for piece in pieces]
    torch._foreach_lerp_(momenta, each, 1 - momentum)
    torch._foreach_lerp_(each, momenta, momentum)
    out.copy_(directions)


def descend(rules: Mapping[str, Rule], lr: float, decay: float, pieces: Sequence[Piece], directions: Tensor) -> None:
    """Decays the pieces' weights and steps them. The step has about the size of AdamW's, so one rate serves both."""
    kept, sizes = [], []
    for piece in pieces:
        assert piece.spec is not None
        rule = rules[piece.name]
        kept.append(1 - lr * rule.lr_multiplier * decay * rule.decays)
        sizes.append(lr * rule.lr_multiplier * 0.2 * math.sqrt(max(piece.spec.shape)))
    masters, steps = [piece.master for piece in pieces], _split(directions.float(), pieces)
    torch._foreach_mul_(steps, sizes)
    torch._foreach_mul_(masters, kept)
    torch._foreach_sub_(masters, steps)
    if low := [(piece.weight, piece.master) for piece in pieces if piece.weight is not None]:
        torch._foreach_copy_([weight for weight, _ in low], [master for _, master in low])


def _split(vector: Tensor, pieces: Sequence[Piece]) -> list[Tensor]:
    return list(vector.split([len(piece.master) for piece in pieces]))
