"""fp8 weights, with a scale for each block of a matrix. A block may also be a row, or the whole matrix."""

import math
import re
from dataclasses import dataclass

from torch import Tensor

from gacc.ops.layout import ceil_div
from gacc.recipes.hub.quantisation import WHOLE_MATRIX, Block, Quantisation
from gacc.recipes.hub.quantised import mxfp4
from gacc.recipes.hub.quantised.dequantised import Dequantised, spread
from gacc.recipes.hub.quantised.parts import FLOATS, Part, Parts

_FP8 = ("F8_E4M3", "F8_E5M2")
_PACKED = "I8"
"""DeepSeek-V4 has its experts in 4-bit floats, two to a byte."""
_EXPONENTS = ("F8_E8M0", "U8")
_WEIGHT_SCALE = re.compile(r"(_scale_inv|\.weight_scale|\.qscale_weight)$")
_UNNEEDED = re.compile(r"(activation_scale|\.(input|output|q|k|v|kv|prob)_scale|\.qscale_act|_zero_point)$")
"""The scales of activations and of the KV cache, and the zero points that older files hold for symmetric weights."""


@dataclass(frozen=True)
class Fp8:
    codes: Part
    scales: Part
    shape: tuple[int, ...]
    block: tuple[int, int]

    def band(self, matrix: int, first: int, end: int) -> Tensor:
        codes = self.codes.mapped()
        codes = codes.view(-1, *codes.shape[-2:])[matrix, first:end]
        values = mxfp4.e2m1(codes) if self.codes.stored.dtype == _PACKED else codes.float()
        block_rows, block_columns = self.block
        top, skipped = divmod(first, block_rows)
        scales = self._scales_of(matrix)[top : ceil_div(end, block_rows)]
        scales = mxfp4.e8m0(scales) if self.scales.stored.dtype in _EXPONENTS else scales.float()
        by_column = scales.repeat_interleave(block_columns, 1)[:, : self.shape[-1]]
        return values.mul_(spread(by_column, block_rows, skipped, skipped + len(values)))

    def _scales_of(self, matrix: int) -> Tensor:
        grids = self.scales.mapped().view(-1, *_grid(self.shape, self.block))
        return grids[matrix if len(grids) > 1 else 0]  # A stack may have one scale in all.


def find(parts: Parts) -> dict[str, Dequantised]:
    quantisation = parts.source.quantisation
    assert quantisation is not None
    found = {}
    for name, stored in list(parts.left.items()):
        is_quantised = stored.dtype in _FP8 or (stored.dtype == _PACKED and name.endswith(".weight"))
        if _UNNEEDED.search(name):
            del parts.left[name]
        elif is_quantised and not _WEIGHT_SCALE.search(name):
            found[name] = _weight(parts, name, quantisation)
    for name in parts.left:
        if _WEIGHT_SCALE.search(name):
            raise parts.error(f"{name} is the scale of a weight that is missing, or is not in fp8")
    return found


def _weight(parts: Parts, name: str, quantisation: Quantisation) -> Dequantised:
    is_compressed_tensors = quantisation.method == "compressed-tensors fp8"
    codes = parts.take(name, _FP8 if is_compressed_tensors else (*_FP8, _PACKED))
    shape = codes.stored.shape
    if len(shape) < 2:
        raise parts.error(f"{name} has the shape {shape}, which is no matrix")
    scales_name = _scales_name(parts, name, is_compressed_tensors)
    blocks = quantisation.blocks
    dtypes: tuple[str, ...] = FLOATS if is_compressed_tensors else (*FLOATS, *_EXPONENTS)
    if codes.stored.dtype == _PACKED:
        shape = (*shape[:-1], 2 * shape[-1])
        blocks = ((1, mxfp4.BLOCK),)
    elif scales_name.endswith("_scale") and not is_compressed_tensors:  # As an embedding has, even among blocks.
        blocks = (*blocks, WHOLE_MATRIX)

    scales = parts.take(scales_name, dtypes)
    block = _block_of(parts, shape, scales, blocks)
    # `compressed-tensors` multiplies in the dtype of its scales, and `transformers` in fp32.
    dtype = scales.stored.dtype if is_compressed_tensors else "F32"
    return Dequantised.of(codes, Fp8(codes, scales, shape, block), dtype)


def _scales_name(parts: Parts, name: str, is_compressed_tensors: bool) -> str:
    """Despite the `_inv`, every one of these multiplies its weight."""
    module = name.removesuffix(".weight")
    spellings = [f"{name}_scale_inv", f"{name}_scale", f"{module}.scale", f"{module}.qscale_weight"]
    if is_compressed_tensors:
        spellings = [f"{name}_scale"]
    return next((each for each in spellings if each in parts.left), spellings[0])


def _block_of(parts: Parts, shape: tuple[int, ...], scales: Part, blocks: tuple[Block, ...]) -> tuple[int, int]:
    """The one of `blocks` that gives a weight of `shape` these scales."""
    stack = shape[:-2]
    found = scales.stored.shape
    wanted = []
    for rows, columns in blocks:
        block = rows or shape[-2], columns or shape[-1]
        wanted.append((*stack, *_grid(shape, block)))
        is_per_tensor = (rows, columns) == WHOLE_MATRIX and (found == stack or math.prod(found) == 1)
        if found == wanted[-1] or is_per_tensor:
            return block
    raise parts.error(
        f"{scales.stored.key} has the wrong shape, {found}. For a weight of {shape}, its config.json calls for "
        f"{' or '.join(map(str, wanted)) or 'no scales'}"
    )


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    """The blocks down and across one matrix."""
    return ceil_div(shape[-2], block[0]), ceil_div(shape[-1], block[1])
