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

CPU_TILE = 1 << 11
GPU_TILE = 1 << 16
"""The blocks that torch's ops take at once, which bounds their temporaries. A CPU's fit in its cache."""

_SMALLEST_SCALE = 1e-38
_LEVELS = torch.tensor(LEVELS, dtype=torch.float32, device="cpu")
_MIDPOINTS = (_LEVELS[:-1] + _LEVELS[1:]) / 2
_PAIRS = torch.cartesian_prod(_LEVELS, _LEVELS)

Pass = Callable[[Tensor, Tensor, torch.dtype], Tensor]
"""Takes codes [blocks, 32] and scales [blocks, 1], and returns their values [blocks, 64] in a dtype."""


def block_count(numel: int) -> int:
    return ceil_div(numel, BLOCK)


def tiles(blocks: int, device: torch.device) -> list[slice]:
    size = CPU_TILE if device.type == "cpu" else GPU_TILE
    return [slice(start, start + size) for start in range(0, blocks, size)]


def quantise(values: Tensor) -> tuple[Tensor, Tensor]:
    """The uint8 codes [blocks, 32] and fp32 scales [blocks, 1] of a flat tensor. Zeros fill the last block."""
    blocks = block_count(len(values))
    codes = values.new_empty(blocks, BLOCK_BYTES, dtype=torch.uint8)
    scales = values.new_empty(blocks, 1, dtype=torch.float32)
    if not values.is_meta:
        for tile in tiles(blocks, values.device):
            codes[tile], scales[tile] = _quantise_tile(values[tile.start * BLOCK : tile.stop * BLOCK])
    return codes, scales


def _quantise_tile(values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = F.pad(values.float(), (0, -len(values) % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(1, keepdim=True)
    # A product with the reciprocal rounds otherwise than a quotient, and is what `bitsandbytes` takes.
    scaled = blocks * scales.clamp(min=_SMALLEST_SCALE).reciprocal()
    codes = torch.bucketize(scaled, _MIDPOINTS.to(scaled.device), out_int32=True).to(torch.uint8)
    return codes[:, 0::2] << 4 | codes[:, 1::2], scales


def level_pairs(device: torch.device) -> Tensor:
    """The two levels of each byte, [256, 2]. A GPU gets them once, so that no update waits for a copy."""
    return _PAIRS if device.type == "cpu" else _level_pairs_on(device)


@functools.cache
def _level_pairs_on(device: torch.device) -> Tensor:
    return _PAIRS.to(device)


def dequantise(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The reference `Pass`. A value is its level times its scale in fp32, rounded once."""
    return dequantise_into(codes, scales, codes.new_empty(len(codes), BLOCK, dtype=dtype))


def dequantise_into(codes: Tensor, scales: Tensor, out: Tensor) -> Tensor:
    pairs = level_pairs(codes.device).view(torch.int64).view(-1)  # One lookup then moves both levels.
    for tile in tiles(len(codes), codes.device):
        levels = pairs.index_select(0, codes[tile].view(-1).int()).view(torch.float32)
        torch.mul(levels.view(-1, BLOCK), scales[tile], out=out[tile])
    return out


def dequantise_plainly(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A `Pass` with no tiles, for the compiler to fuse."""
    levels = codes.new_tensor(LEVELS, dtype=torch.float32)
    halves = torch.stack([codes >> 4, codes & 15], -1).flatten(1)
    return (levels[halves.int()] * scales).to(dtype)


@torch.no_grad()
def round_(weight: Tensor) -> Tensor:
    """Gives a contiguous tensor, in place, the values that it has once quantised."""
    for tile in tiles(block_count(weight.numel()), weight.device):
        values = weight.view(-1)[tile.start * BLOCK : tile.stop * BLOCK]
        codes, scales = _quantise_tile(values)
        values.copy_(dequantise(codes, scales, torch.float32).view(-1)[: len(values)])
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
        """The tensor in floats, which the caller should drop as soon as it is used."""
        flat = run(self.codes, self.scales, self.dtype).view(-1)
        values = flat[: math.prod(self.shape)].view(self.shape)
        return values.t() if self.is_transposed else values
