"""Cross-entropy over rows of logits. Forward reads them once; backward turns them into their gradient.

A row's stride is padded to a multiple of 16, so the loads are wide whatever the size of the vocabulary.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gacc.ops.cross_entropy import UNSCALED, Scaling
from gacc.ops.kernels.common import narrow, on, program_id
from gacc.ops.layout import ceil_div

BLOCK = 4096
WARPS = 8


@triton.jit
def scaled(x: tl.tensor, FACTOR: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    if CAP is not None:
        x = CAP * (2 * tl.sigmoid(x * (2 * FACTOR / CAP)) - 1)  # Triton has no portable tanh.
    elif FACTOR != 1:
        x = x * FACTOR
    return x


@triton.jit
def cross_entropy_forward_kernel(
    logits: tl.tensor, labels: tl.tensor, log_sums: tl.tensor, losses: tl.tensor,
    CLASSES: tl.constexpr, STRIDE: tl.constexpr, FACTOR: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = program_id(0)
    first = logits + row * STRIDE
    # The sum is kept relative to the largest logit so far, so that nothing overflows.
    largest = tl.full((), -3e38, tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, CLASSES, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(first + columns, columns < STRIDE, other=0.0).to(tl.float32)
        x = tl.where(columns < CLASSES, scaled(x, FACTOR, CAP), float("-inf"))
        top = tl.maximum(largest, tl.max(x))
        total = total * tl.exp(largest - top) + tl.sum(tl.exp(x - top))
        largest = top
    log_sum = largest + tl.log(total)
    label = tl.load(labels + row)
    label_logit = tl.load(first + label, (label >= 0) & (label < CLASSES), other=float("nan")).to(tl.float32)
    tl.store(log_sums + row, log_sum)
    tl.store(losses + row, tl.where(label >= 0, log_sum - scaled(label_logit, FACTOR, CAP), 0.0))


@triton.jit
def cross_entropy_backward_kernel(
    logits: tl.tensor, labels: tl.tensor, log_sums: tl.tensor, scale: tl.tensor,
    CLASSES: tl.constexpr, STRIDE: tl.constexpr, SCALE_STRIDE: tl.constexpr,
    FACTOR: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = program_id(0)
    columns = program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + row * STRIDE + columns
    label = tl.load(labels + row)
    x = scaled(tl.load(at, columns < STRIDE, other=0.0).to(tl.float32), FACTOR, CAP)
    probability = tl.exp(x - tl.load(log_sums + row))
    grad = (probability - tl.where(columns == label, 1.0, 0.0)) * (tl.load(scale + row * SCALE_STRIDE) * FACTOR)
    if CAP is not None:
        grad *= 1 - (x / CAP) * (x / CAP)
    grad = tl.where((columns < CLASSES) & (label >= 0), grad, 0.0)
    tl.store(at, narrow(grad, logits.dtype.element_ty), columns < STRIDE)


def score(logits: Tensor, labels: Tensor, scaling: Scaling = UNSCALED) -> tuple[Tensor, Tensor]:
    log_sums, losses = logits.new_empty(2, len(logits), dtype=torch.float32)
    with on(logits.device):
        cross_entropy_forward_kernel[(len(logits),)](
            logits, labels, log_sums, losses, logits.shape[1], logits.stride(0), *scaling, BLOCK, num_warps=WARPS
        )
    return log_sums, losses


def differentiate(logits: Tensor, labels: Tensor, log_sums: Tensor, scale: Tensor, scaling: Scaling = UNSCALED) -> None:
    rows, classes = logits.shape
    scale_stride = scale.stride(0) if scale.dim() > 0 else 0  # With 0, all rows read the same number.
    with on(logits.device):
        cross_entropy_backward_kernel[rows, ceil_div(classes, BLOCK)](
            logits, labels, log_sums, scale, classes, logits.stride(0), scale_stride, *scaling, BLOCK, num_warps=WARPS
        )
