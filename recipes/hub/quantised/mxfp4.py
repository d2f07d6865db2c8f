"""mxfp4, as gpt-oss stores its experts: 4-bit floats, of which each 32 share a power of two."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gacc.ops.layout import ceil_div
from gacc.recipes.hub.quantised.dequantised import Dequantised, unpacked
from gacc.recipes.hub.quantised.parts import Part, Parts

BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEVELS = (*_MAGNITUDES, *(-each for each in _MAGNITUDES))
_CODES = "_blocks"
_SCALES = "_scales"


def e2m1(packed: Tensor) -> Tensor:
    """The values of packed 4-bit floats, which have two bits of exponent and one of mantissa."""
    return unpacked(packed.view(torch.uint8), _LEVELS, high_first=False)


def e8m0(exponents: Tensor) -> Tensor:
    """The powers of two that bytes stand for."""
    return exponents.view(torch.float8_e8m0fnu).float()


@dataclass(frozen=True)
class Mxfp4:
    """The files have [experts, outputs, blocks of inputs], and the model has [experts, inputs, outputs]."""

    codes: Part
    scales: Part

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, blocks = self.scales.stored.shape
        return experts, blocks * BLOCK, outputs

    def band(self, matrix: int, first: int, end: int) -> Tensor:
        blocks = slice(first // BLOCK, ceil_div(end, BLOCK))
        values = e2m1(self.codes.mapped()[matrix, :, blocks])
        values *= e8m0(self.scales.mapped()[matrix, :, blocks, None])
        return values.flatten(1).t()[first % BLOCK :][: end - first]


def find(parts: Parts) -> dict[str, Dequantised]:
    names = [name.rpartition("_")[0] for name in parts.left if name.endswith((_CODES, _SCALES))]
    found = {}
    for name in dict.fromkeys(names):
        codes = parts.take(name + _CODES, ("U8",))
        shape = codes.stored.shape
        if len(shape) != 4 or shape[-1] != BLOCK // 2:
            raise parts.error(f"{name}{_CODES} has the wrong shape, {shape}, and needs (experts, outputs, blocks, 16)")
        scales = parts.take(name + _SCALES, ("U8", "F8_E8M0"), shape[:-1])
        found[name] = Dequantised.of(codes, Mxfp4(codes, scales), "F32")
    return found
