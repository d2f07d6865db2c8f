"""The experts' SwiGLU and routing weights in one pass for each direction, in fp32. A program takes whole rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gacc.ops.kernels.common import INTERPRETED, narrow, next_power_of_2, on, program_id
from gacc.ops.layout import ceil_div
from gacc.ops.weighted_swiglu import Passes

ROWS = 256 if INTERPRETED else 8
COLUMNS = 256


@triton.jit
def weighted_swiglu_forward_kernel(
    gate_up: tl.tensor, weights: tl.tensor, out: tl.tensor, count: tl.int64,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = (program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    weight = tl.load(weights + row, row < count, other=0.0).to(tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        is_inside = (row < count) & (column < WIDTH)
        at = row * 2 * WIDTH + column
        g = tl.load(gate_up + at, is_inside, other=0.0).to(tl.float32)
        u = tl.load(gate_up + at + WIDTH, is_inside, other=0.0).to(tl.float32)
        tl.store(out + row * WIDTH + column, narrow(g * tl.sigmoid(g) * u * weight, out.dtype.element_ty), is_inside)


@triton.jit
def weighted_swiglu_backward_kernel(
    grad: tl.tensor, gate_up: tl.tensor, weights: tl.tensor, grad_gate_up: tl.tensor, grad_weights: tl.tensor,
    count: tl.int64, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = program_id(0) * ROWS + tl.arange(0, ROWS)
    row = rows[:, None]
    weight = tl.load(weights + row, row < count, other=0.0).to(tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        is_inside = (row < count) & (column < WIDTH)
        at = row * 2 * WIDTH + column
        dy = tl.load(grad + row * WIDTH + column, is_inside, other=0.0).to(tl.float32)
        g = tl.load(gate_up + at, is_inside, other=0.0).to(tl.float32)
        u = tl.load(gate_up + at + WIDTH, is_inside, other=0.0).to(tl.float32)
        s = tl.sigmoid(g)
        total += dy * g * s * u
        dy *= weight
        tl.store(grad_gate_up + at, narrow(dy * u * s * (1 + g * (1 - s)), grad_gate_up.dtype.element_ty), is_inside)
        tl.store(grad_gate_up + at + WIDTH, narrow(dy * g * s, grad_gate_up.dtype.element_ty), is_inside)
    tl.store(grad_weights + rows, narrow(tl.sum(total, 1), grad_weights.dtype.element_ty), rows < count)


def _sizes(gate_up: Tensor) -> tuple[int, int, int, int]:
    width = gate_up.size(1) // 2
    return len(gate_up), width, ROWS, min(COLUMNS, next_power_of_2(width))


def forward(gate_up: Tensor, weights: Tensor) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.size(1) // 2)
    with on(gate_up.device):
        weighted_swiglu_forward_kernel[(ceil_div(len(gate_up), ROWS),)](gate_up, weights, out, *_sizes(gate_up))
    return out


def backward(grad: Tensor, gate_up: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate_up = torch.empty_like(gate_up)
    grad_weights = torch.empty_like(weights)
    with on(gate_up.device):
        weighted_swiglu_backward_kernel[(ceil_div(len(gate_up), ROWS),)](
            grad, gate_up, weights, grad_gate_up, grad_weights, *_sizes(gate_up)
        )
    return grad_gate_up, grad_weights


PASSES = Passes(forward, backward)
