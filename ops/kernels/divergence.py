"""The loss of distillation over rows of logits. A program reads its two rows for the loss, and again for the gradient.

`ops/divergence.py` has the formula. Strides are padded as for the cross-entropy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gacc.ops.divergence import Divergence, Logits
from gacc.ops.kernels.common import narrow, on, program_id
from gacc.ops.kernels.cross_entropy import scaled

BLOCK = 2048
WARPS = 8


@triton.jit
def _summed(x: tl.tensor, is_in: tl.tensor, largest: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A running sum of exponentials relative to the largest so far: that, the sum, and the block's terms."""
    top = tl.maximum(largest, tl.max(tl.where(is_in, x, -3e38)))
    terms = tl.where(is_in, tl.exp(x - top), 0.0)
    return top, total * tl.exp(largest - top) + tl.sum(terms), terms


@triton.jit
def divergence_kernel(
    student: tl.tensor, teacher: tl.tensor, labels: tl.tensor, losses: tl.tensor,
    CLASSES: tl.constexpr, STRIDE: tl.constexpr, FACTOR: tl.constexpr, CAP: tl.constexpr,
    COMMON: tl.constexpr, TEACHER_STRIDE: tl.constexpr, TEACHER_FACTOR: tl.constexpr, TEACHER_CAP: tl.constexpr,
    TEMPERATURE: tl.constexpr, REVERSE: tl.constexpr, HARD_WEIGHT: tl.constexpr, SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = program_id(0)
    own = student + row * STRIDE
    theirs = teacher + row * TEACHER_STRIDE
    label = tl.load(labels + row)
    top_q = tl.full((), -3e38, tl.float32)
    top_p = tl.full((), -3e38, tl.float32)
    top_hard = tl.full((), -3e38, tl.float32)
    total_q = tl.zeros((), tl.float32)
    total_p = tl.zeros((), tl.float32)
    total_hard = tl.zeros((), tl.float32)
    gaps = tl.zeros((), tl.float32)  # The logits' differences, weighted by the first distribution's terms.
    label_logit = tl.zeros((), tl.float32)
    for start in range(0, CLASSES, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        is_common = columns < COMMON
        x = scaled(tl.load(own + columns, columns < STRIDE, other=0.0).to(tl.float32), FACTOR, CAP)
        y = tl.load(theirs + columns, columns < TEACHER_STRIDE, other=0.0).to(tl.float32)
        y = scaled(y, TEACHER_FACTOR, TEACHER_CAP) / TEMPERATURE
        gap = tl.where(is_common, x / TEMPERATURE - y, 0.0)
        new_q, total_q, q = _summed(x / TEMPERATURE, is_common, top_q, total_q)
        new_p, total_p, p = _summed(y, is_common, top_p, total_p)
        if REVERSE:
            gaps = gaps * tl.exp(top_q - new_q) + tl.sum(q * gap)
        else:
            gaps = gaps * tl.exp(top_p - new_p) - tl.sum(p * gap)
        top_q = new_q
        top_p = new_p
        if HARD_WEIGHT != 0:
            top_hard, total_hard, terms = _summed(x, columns < CLASSES, top_hard, total_hard)  # noqa: RUF059
            label_logit += tl.sum(tl.where(columns == label, x, 0.0))

    log_sum_q = top_q + tl.log(total_q)
    log_sum_p = top_p + tl.log(total_p)
    divergence = gaps / total_q - log_sum_q + log_sum_p if REVERSE else gaps / total_p - log_sum_p + log_sum_q
    loss = TEMPERATURE * TEMPERATURE * divergence
    if HARD_WEIGHT != 0:
        log_sum_hard = top_hard + tl.log(total_hard)
        loss += HARD_WEIGHT * (log_sum_hard - label_logit)
    tl.store(losses + row, tl.where(label >= 0, loss, 0.0))

    if SCALE is not None:
        for start in range(0, CLASSES, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = scaled(tl.load(own + columns, columns < STRIDE, other=0.0).to(tl.float32), FACTOR, CAP)
            y = tl.load(theirs + columns, columns < TEACHER_STRIDE, other=0.0).to(tl.float32)
            log_q = x / TEMPERATURE - log_sum_q
            log_p = scaled(y, TEACHER_FACTOR, TEACHER_CAP) / TEMPERATURE - log_sum_p
            soft = tl.exp(log_q) * (log_q - log_p - divergence) if REVERSE else tl.exp(log_q) - tl.exp(log_p)
            grad = tl.where(columns < COMMON, TEMPERATURE * soft, 0.0)
            if HARD_WEIGHT != 0:
                grad += HARD_WEIGHT * (tl.exp(x - log_sum_hard) - tl.where(columns == label, 1.0, 0.0))
            if CAP is not None:
                grad *= 1 - (x / CAP) * (x / CAP)
            grad = tl.where((columns < CLASSES) & (label >= 0), grad * (SCALE * FACTOR), 0.0)
            tl.store(own + columns, narrow(grad, student.dtype.element_ty), columns < STRIDE)


def run(student: Logits, teacher: Logits, labels: Tensor, settings: Divergence, scale: float | None) -> Tensor:
    own = student.values
    theirs = teacher.values
    losses = own.new_empty(len(own), dtype=torch.float32)
    own_form = own.size(1), own.stride(0), *student.scaling
    their_form = min(own.size(1), theirs.size(1)), theirs.stride(0), *teacher.scaling
    with on(own.device):
        divergence_kernel[(len(own),)](
            own, theirs, labels, losses, *own_form, *their_form, *settings, scale, BLOCK, num_warps=WARPS
        )
    return losses
