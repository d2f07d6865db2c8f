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

WORDS = 8192 if INTERPRETED else 512
"""The 32-bit words of codes that a program takes."""


@triton.jit
def nf4_dequantise_kernel(
    words: tl.tensor, scales: tl.tensor, pairs: tl.tensor, out: tl.tensor, count: tl.int64, WORDS: tl.constexpr
) -> None:
    # A row is one word, whose 8 codes become one 16-byte store of bf16. A block has 8 words.
    word = (program_id(0) * WORDS + tl.arange(0, WORDS))[:, None]
    place = tl.arange(0, 8)[None, :]
    is_inside = word < count
    packed = tl.load(words + word, is_inside, other=0)
    scale = tl.load(scales + word // 8, is_inside, other=0.0)
    codes = (packed >> ((place ^ 1) * 4)) & 15  # The earlier code of a byte is its high half.
    # The second levels of the first 16 bytes are the 16 levels. They lie in one line of the cache.
    values = tl.load(pairs + codes * 2 + 1) * scale
    tl.store(out + word * 8 + place, narrow(values, out.dtype.element_ty), is_inside)


def dequantise(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    words = codes.view(torch.int32)
    out = codes.new_empty(len(codes), nf4.BLOCK, dtype=dtype)
    pairs = nf4.level_pairs(codes.device)
    with on(codes.device):
        nf4_dequantise_kernel[(ceil_div(words.numel(), WORDS),)](words, scales, pairs, out, words.numel(), WORDS)
    return out
