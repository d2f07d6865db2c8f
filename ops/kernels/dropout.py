"""Keyed dropout, with or without a residual add, in one pass. Backward is the same pass over the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gacc.ops.dropout import Mask
from gacc.ops.kernels.common import INTERPRETED, narrow, next_power_of_2, on, program_id
from gacc.ops.layout import ceil_div

TILE = 1 << 16 if INTERPRETED else 2048
"""Elements that a program takes."""


@triton.jit
def factors(
    row_keys: tl.tensor, column_keys: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    count: tl.int64, width: tl.int64, threshold: int, scale: float,
) -> tl.tensor:  # fmt: skip
    """`Mask.factors`, for a column of `rows` and a row of `columns`."""
    bits = tl.load(row_keys + rows, rows < count, other=0) * tl.load(column_keys + columns, columns < width, other=0)
    return tl.where(bits >= threshold, scale, 0.0)


@triton.jit(do_not_specialize=["threshold"])
def dropout_kernel(
    x: tl.tensor, residual: tl.tensor, out: tl.tensor, row_keys: tl.tensor, column_keys: tl.tensor,
    count: tl.int64, width: tl.int64, threshold: int, scale: float, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    program = program_id(0)
    across = tl.cdiv(width, BLOCK)  # The programs that lie side by side.
    rows = program // across * ROWS + tl.arange(0, ROWS)[:, None]
    columns = program % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < width)
    at = rows * width + columns
    y = tl.load(x + at, inside, other=0.0).to(tl.float32)
    y *= factors(row_keys, column_keys, rows, columns, count, width, threshold, scale)
    if residual is not None:
        y += tl.load(residual + at, inside, other=0.0).to(tl.float32)
    tl.store(out + at, narrow(y, out.dtype.element_ty), inside)


def run(x: Tensor, mask: Mask, residual: Tensor | None) -> Tensor:
    x = x.contiguous()
    dtype = x.dtype
    if residual is not None:
        residual = residual.contiguous()
        dtype = torch.promote_types(dtype, residual.dtype)
    out = torch.empty_like(x, dtype=dtype)
    count = mask.rows.numel()
    width = len(mask.columns)
    block = min(next_power_of_2(width), 256)
    rows = TILE // block
    programs = ceil_div(count, rows) * ceil_div(width, block)
    row_keys = mask.rows.contiguous()
    with on(x.device):
        dropout_kernel[(programs,)](
            x, residual, out, row_keys, mask.columns, count, width, mask.threshold, mask.scale, block, rows
        )
    return out
