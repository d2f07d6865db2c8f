"""Keyed dropout, with or without a residual add, in one pass. Backward is the same pass over the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gacc.ops.dropout import Mask
from gacc.ops.kernels.common import INTERPRETED, narrow, on, program_id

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
    program, across = program_id(0), tl.cdiv(width, BLOCK)
    rows = program // across * ROWS + tl.arange(0, ROWS)[:, None]
    columns = program % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, at = (rows < count) & (columns < width), rows * width + columns
    y = tl.load(x + at, inside, other=0.0).to(tl.float32)
    y *= factors(row_keys, column_keys, rows, columns, count, width, threshold, scale)
    if residual is not None:
        y += tl.load(residual + at, inside, other=0.0).to(tl.float32)
    tl.store(out + at, narrow(y, out.dtype.element_ty), inside)


def run(x: Tensor, mask: Mask, residual: Tensor | None) -> Tensor:
    x, residual = x.contiguous(), None if residual is None else residual.contiguous()
    out = torch.empty_like(x, dtype=x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype))
    count, width = mask.rows.numel(), len(mask.columns)
    block = min(1 << (width - 1).bit_length(), 256)
    rows = TILE // block
    with on(x.device):
        dropout_kernel[(-(-count // rows) * -(-width // block),)](
            x,
            residual,
            out,
            mask.rows.contiguous(),
            mask.columns,
            count,
            width,
            mask.threshold,
            mask.scale,
            block,
            rows,
        )
    return out
