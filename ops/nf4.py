"""NF4 (Dettmers et al., 2023): weights in 4.5 bits each, with the values and the bytes of `bitsandbytes`.

Each block of 64 consecutive elements keeps its largest magnitude in fp32, and for each element the nearest of 16
levels. Blocks are independent, so a tensor quantised in aligned slices equals one that is quantised whole.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gacc.ops.layout import ceil_div

BLOCK = 64
"""The elements that share a scale."""
BLOCK_BYTES = BLOCK // 2
"""The bytes of a block's codes. A byte holds two, with the earlier one in its high half."""

LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
"""The value of each code, in units of its block's scale."""

CHUNK_BLOCKS = 1 << 15
"""The blocks that are worked on at once, which bounds the temporaries."""

_SMALLEST_SCALE = 1e-38
_LEVELS = torch.tensor(LEVELS, dtype=torch.float32, device="cpu")
_MIDPOINTS = (_LEVELS[:-1] + _LEVELS[1:]) / 2
_PAIRS = torch.cartesian_prod(_LEVELS, _LEVELS)

Pass = Callable[[Tensor, Tensor, torch.dtype], Tensor]
"""Takes codes [blocks, 32] and scales [blocks, 1], and returns their values [blocks, 64] in a dtype."""


def block_count(numel: int) -> int:
    return ceil_div(numel, BLOCK)


def quantise(values: Tensor) -> tuple[Tensor, Tensor]:
    """The uint8 codes [blocks, 32] and fp32 scales [blocks, 1] of a flat tensor. Zeros fill the last block."""
    blocks = F.pad(values.float(), (0, -len(values) % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(1, keepdim=True)
    # A product with the reciprocal rounds otherwise than a quotient, and is what `bitsandbytes` takes.
    blocks *= scales.clamp(min=_SMALLEST_SCALE).reciprocal()
    codes = torch.bucketize(blocks, _MIDPOINTS.to(blocks.device), out_int32=True).to(torch.uint8)
    return codes[:, 0::2] << 4 | codes[:, 1::2], scales


def level_pairs(device: torch.device) -> Tensor:
    """The two levels of each byte, [256, 2]. A GPU gets them once, so that no update waits for a copy."""
    return _PAIRS if device.type == "cpu" else _level_pairs_on(device)


@functools.cache
def _level_pairs_on(device: torch.device) -> Tensor:
    return _PAIRS.to(device)


def dequantise(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The reference `Pass`. A value is its level times its scale in fp32, rounded once."""
    out = codes.new_empty(len(codes), BLOCK, dtype=dtype)
    for start in range(0, len(codes), CHUNK_BLOCKS):
        chunk = slice(start, start + CHUNK_BLOCKS)
        dequantise_chunk(codes[chunk], scales[chunk], out[chunk])
    return out


def dequantise_chunk(codes: Tensor, scales: Tensor, out: Tensor) -> None:
    pairs = level_pairs(codes.device).view(torch.int64).view(-1)  # One lookup then moves both levels.
    levels = pairs.index_select(0, codes.view(-1).int()).view(torch.float32)
    torch.mul(levels.view(-1, BLOCK), scales, out=out)


def dequantise_plainly(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A `Pass` with no chunks, for the compiler to fuse."""
    levels = codes.new_tensor(LEVELS, dtype=torch.float32)
    halves = torch.stack([codes >> 4, codes & 15], -1).flatten(1)
    return (levels[halves.int()] * scales).to(dtype)


@torch.no_grad()
def round_(weight: Tensor) -> Tensor:
    """Gives a contiguous tensor, in place, the values that it has once quantised."""
    for chunk in weight.view(-1).split(CHUNK_BLOCKS * BLOCK):
        codes, scales = quantise(chunk)
        chunk.copy_(dequantise(codes, scales, torch.float32).view(-1)[: len(chunk)])
    return weight


class Weight(NamedTuple):
    """A quantised tensor of any shape."""

    codes: Tensor
    scales: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    """The dtype that it is computed with."""
    is_transposed: bool = False
    """Whether its values are the transpose of the matrix of `shape` that the codes hold."""

    def t(self) -> "Weight":
        return Weight(self.codes, self.scales, self.shape, self.dtype, not self.is_transposed)

    def to(self, dtype: torch.dtype) -> "Weight":
        return Weight(self.codes, self.scales, self.shape, dtype, self.is_transposed)

    def values(self, run: Pass) -> Tensor:
        """A new tensor, which the caller should drop as soon as it is used."""
        flat = run(self.codes, self.scales, self.dtype).view(-1)
        values = flat[: math.prod(self.shape)].view(self.shape)
        return values.t() if self.is_transposed else values
