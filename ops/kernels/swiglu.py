"""SwiGLU in one pass for each direction, with the activation in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gacc.ops.kernels.common import INTERPRETED, narrow, on, program_id
from gacc.ops.layout import ceil_div
from gacc.ops.swiglu import Passes

BLOCK = 1 << 16 if INTERPRETED else 2048


@triton.jit
def swiglu_forward_kernel(gate: tl.tensor, up: tl.tensor, out: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    at = program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at, at < count, other=0.0).to(tl.float32)
    u = tl.load(up + at, at < count, other=0.0).to(tl.float32)
    tl.store(out + at, narrow(g * tl.sigmoid(g) * u, out.dtype.element_ty), at < count)


@triton.jit
def swiglu_backward_kernel(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, grad_gate: tl.tensor, grad_up: tl.tensor,
    count: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = program_id(0) * BLOCK + tl.arange(0, BLOCK)
    dy = tl.load(grad + at, at < count, other=0.0).to(tl.float32)
    g = tl.load(gate + at, at < count, other=0.0).to(tl.float32)
    u = tl.load(up + at, at < count, other=0.0).to(tl.float32)
    s = tl.sigmoid(g)
    tl.store(grad_gate + at, narrow(dy * u * s * (1 + g * (1 - s)), grad_gate.dtype.element_ty), at < count)
    tl.store(grad_up + at, narrow(dy * g * s, grad_up.dtype.element_ty), at < count)


def forward(gate: Tensor, up: Tensor) -> Tensor:
    out = torch.empty_like(gate)
    with on(gate.device):
        swiglu_forward_kernel[(ceil_div(gate.numel(), BLOCK),)](gate, up, out, gate.numel(), BLOCK)
    return out


def backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
    with on(gate.device):
        swiglu_backward_kernel[(ceil_div(gate.numel(), BLOCK),)](
            grad, gate, up, grad_gate, grad_up, gate.numel(), BLOCK
        )
    return grad_gate, grad_up


PASSES = Passes(forward, backward)
