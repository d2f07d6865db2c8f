"""The loss of distillation over rows of logits, in torch ops: the reference for the kernel.

With teacher p and student q at temperature T, a row loses T^2 KL(p || q), or T^2 KL(q || p), plus a weight times the
student's cross-entropy. p and q are over the classes that both have. A row with a negative label is ignored.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gacc.ops.cross_entropy import Scaling, tile_rows


class Divergence(NamedTuple):
    temperature: float = 1.0
    reverse: bool = False
    """Whether it is KL(q || p)."""
    hard_weight: float = 0.0


class Logits(NamedTuple):
    """A head's own output, [rows, classes], and what its model does to that."""

    values: Tensor
    scaling: Scaling


Pass = Callable[[Logits, Logits, Tensor, Divergence, float | None], Tensor]
"""Takes the student's logits, the teacher's, the labels, the settings and a scale, and returns each row's loss.

Unless the scale is None, it overwrites the student's logits with their gradient times the scale.
"""


def plain(student: Tensor, teacher: Tensor, labels: Tensor, settings: Divergence) -> Tensor:
    """Each row's loss from whole logits, through autograd."""
    student = student.to(torch.promote_types(student.dtype, torch.float32))
    log_q, log_p = _log_probs(student, teacher.detach().to(student.dtype), settings.temperature)
    first, second = (log_q, log_p) if settings.reverse else (log_p, log_q)
    losses = settings.temperature**2 * (first.exp() * (first - second)).sum(1)
    if settings.hard_weight:
        losses = losses + settings.hard_weight * F.cross_entropy(student, labels.clamp(min=0), reduction="none")
    return torch.where(labels >= 0, losses, 0.0)


def _log_probs(student: Tensor, teacher: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    classes = min(student.size(1), teacher.size(1))
    log_q, log_p = ((x[:, :classes] / temperature).log_softmax(1) for x in (student, teacher))
    return log_q, log_p


def in_tiles(student: Logits, teacher: Logits, labels: Tensor, settings: Divergence, scale: float | None) -> Tensor:
    rows = tile_rows(student.values.size(1), student.values.device.type)
    losses = []
    for own, theirs, own_labels in zip(*(x.split(rows) for x in (student.values, teacher.values, labels)), strict=True):
        tiles = Logits(own, student.scaling), Logits(theirs, teacher.scaling)
        losses.append(of_tile(*tiles, own_labels, settings, scale))
    return torch.cat(losses)


def of_tile(student: Logits, teacher: Logits, labels: Tensor, settings: Divergence, scale: float | None) -> Tensor:
    temperature, reverse, hard_weight = settings
    scaled = student.scaling.apply(student.values.float())
    log_q, log_p = _log_probs(scaled, teacher.scaling.apply(teacher.values.float()), temperature)
    ratios = log_q - log_p if reverse else log_p - log_q
    q = log_q.exp_()
    weights = q if reverse else log_p.exp_()
    divergences = (weights * ratios).sum(1)
    losses = temperature**2 * divergences
    targets = labels.clamp(min=0)[:, None]
    if hard_weight:
        log_probs = scaled.log_softmax(1)
        losses -= hard_weight * log_probs.gather(1, targets)[:, 0]

    if scale is not None:
        soft = ratios.sub_(divergences[:, None]).mul_(q) if reverse else q.sub_(weights)
        grad = F.pad(soft.mul_(temperature), (0, scaled.size(1) - soft.size(1)))
        if hard_weight:
            hard = log_probs.exp_().scatter_add_(1, targets, torch.full_like(targets, -1, dtype=scaled.dtype))
            grad.add_(hard, alpha=hard_weight)
        if student.scaling.cap is not None:
            grad.mul_(1 - (scaled / student.scaling.cap).square_())
        student.values.copy_(grad.mul_((labels >= 0)[:, None] * (scale * student.scaling.factor)))
    return torch.where(labels >= 0, losses, 0.0)
