"""Dequantising NF4 in one pass, which reads 4.5 bits for each weight and writes it once.

The product is then the library's. With a micro-batch's thousands of rows, a kernel that also multiplied would
dequantise each weight again for every tile of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gacc.ops import nf4
from gacc.ops.kernels.common import INTERPRETED, narrow, on, program_id
from gacc.ops.layout import ceil_div

ROWS = 1024 if INTERPRETED else 64
"""The blocks of a program."""


@triton.jit
def nf4_dequantise_kernel(
    codes: tl.tensor, scales: tl.tensor, pairs: tl.tensor, out: tl.tensor,
    blocks: tl.int64, ROWS: tl.constexpr, BYTES: tl.constexpr,
) -> None:  # fmt: skip
    block = (program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    is_inside = block < blocks
    packed = tl.load(codes + block * BYTES + tl.arange(0, BYTES)[None, :], is_inside, other=0).to(tl.int32)
    scale = tl.load(scales + block, is_inside, other=0.0)
    # The second levels of the first 16 bytes are the 16 levels. Those 128 bytes are one line of the cache.
    first = tl.load(pairs + (packed >> 4) * 2 + 1) * scale
    second = tl.load(pairs + (packed & 15) * 2 + 1) * scale
    values = narrow(tl.interleave(first, second), out.dtype.element_ty)
    tl.store(out + block * (2 * BYTES) + tl.arange(0, 2 * BYTES)[None, :], values, is_inside)


def dequantise(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    blocks = len(codes)
    out = codes.new_empty(blocks, nf4.BLOCK, dtype=dtype)
    pairs = nf4.level_pairs(codes.device)
    with on(codes.device):
        nf4_dequantise_kernel[(ceil_div(blocks, ROWS),)](codes, scales, pairs, out, blocks, ROWS, nf4.BLOCK_BYTES)
    return out
