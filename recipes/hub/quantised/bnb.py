"""The 4-bit weights of `bitsandbytes`: each block of the flattened matrix has a scale, its largest magnitude."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError
from torch import Tensor

from gacc.ops import nf4
from gacc.ops.layout import ceil_div
from gacc.recipes.hub.quantised.dequantised import Dequantised, spread, unpacked
from gacc.recipes.hub.quantised.parts import FLOATS, Part, Parts, size_in_bytes

STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_COMPANIONS = (*STATES, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
"""What follows a weight's name in the names of its other tensors."""
_STORAGES = ("U8", "I8", *FLOATS)
"""The same bytes may be stored as any of these, since FSDP shards only floats."""
_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_FP4_MAGNITUDES = tuple(each / 12 for each in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_LEVELS = {"nf4": nf4.LEVELS, "fp4": (*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES))}
"""`bitsandbytes` too goes by the type, and not by the stored `quant_map`."""

_CONV1D_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_WEIGHTS = (".c_attn.weight", ".q_attn.weight", ".c_proj.weight", ".c_fc.weight")
"""These models hold these as [inputs, outputs], and `transformers` transposes them before it quantises them."""


class State(BaseModel):
    """The JSON in a weight's `quant_state` tensor."""

    quant_type: Literal["nf4", "fp4"]
    blocksize: Literal[32, 64, 128, 256, 512, 1024, 2048, 4096]
    dtype: Literal["float32", "bfloat16", "float16"]
    shape: tuple[PositiveInt, ...]
    nested_blocksize: PositiveInt | None = None
    nested_dtype: Literal["float32"] = "float32"
    nested_offset: FiniteFloat | None = None


@dataclass(frozen=True)
class DoubleQuantisation:
    """The scales are 8-bit codes themselves, in blocks that have a scale each, around one offset."""

    levels: Part
    scales: Part
    block: int
    offset: float

    def decoded(self, codes: Tensor, first: int) -> Tensor:
        """The scales that `codes` stand for. They start at the index `first`."""
        scales = spread(self.scales.mapped(), self.block, first, first + len(codes))
        return self.levels.mapped()[codes.long()] * scales + self.offset


@dataclass(frozen=True)
class FourBit:
    state: State
    codes: Part
    scales: Part
    double: DoubleQuantisation | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.state.shape

    def band(self, matrix: int, first: int, end: int) -> Tensor:
        height, width = self.shape[-2:]
        start = (matrix * height + first) * width
        length = (end - first) * width
        values = self._blocks(start // self.state.blocksize, ceil_div(start + length, self.state.blocksize))
        return values[start % self.state.blocksize :][:length].view(-1, width)

    def _blocks(self, first: int, end: int) -> Tensor:
        """The values of whole blocks. A short last one is padded."""
        size = self.state.blocksize // 2
        packed = self.codes.mapped().view(-1).view(torch.uint8)[first * size : end * size]
        packed = torch.nn.functional.pad(packed, (0, -len(packed) % size))
        values = unpacked(packed.view(-1, size), _LEVELS[self.state.quant_type], high_first=True)
        scales = self.scales.mapped()[first:end]
        if self.double is not None:
            scales = self.double.decoded(scales, first)
        return values.mul_(scales[:, None]).view(-1)


def find(parts: Parts) -> dict[str, Dequantised]:
    names = [name.removesuffix(ending) for name in parts.left for ending in _COMPANIONS if name.endswith(ending)]
    has_conv1d = parts.source.config.get("model_type") in _CONV1D_TYPES
    found = {}
    for name in dict.fromkeys(names):
        weight = _weight(parts, name)
        found[name] = weight.t() if has_conv1d and name.endswith(_CONV1D_WEIGHTS) else weight
    return found


def _weight(parts: Parts, name: str) -> Dequantised:
    state = _state(parts, name)
    size = math.prod(state.shape)
    codes = parts.take(name, _STORAGES)
    is_column = math.prod(codes.stored.shape[1:]) == 1
    if not is_column or size_in_bytes(codes.stored) != ceil_div(size, 2):
        raise parts.error(
            f"{name} has the wrong shape, {codes.stored.shape}. A weight of {state.shape} calls for one column of "
            f"{ceil_div(size, 2):,} bytes"
        )

    blocks = ceil_div(size, state.blocksize)
    double = _double_quantisation(parts, name, state, blocks)
    scales = parts.take(f"{name}.absmax", FLOATS if double is None else ("U8",), (blocks,))
    parts.left.pop(f"{name}.quant_map", None)
    return Dequantised.of(codes, FourBit(state, codes, scales, double), _DTYPES[state.dtype])


def _state(parts: Parts, name: str) -> State:
    key = next((name + ending for ending in STATES if name + ending in parts.left), f"{name}.quant_state")
    text = parts.take(key, ("U8",)).mapped().numpy().tobytes()
    try:
        state = State.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        field = "".join(f"{each}: " for each in first["loc"][:1])
        raise parts.error(f"{key} is not valid ({field}{first['msg']})") from None
    if len(state.shape) < 2:
        raise parts.error(f"{name} has the shape {state.shape}, which is no matrix")
    return state


def _double_quantisation(parts: Parts, name: str, state: State, blocks: int) -> DoubleQuantisation | None:
    if state.nested_blocksize is None and f"{name}.nested_absmax" not in parts.left:
        return None
    if state.nested_blocksize is None or state.nested_offset is None:
        raise parts.error(f"the quant_state of {name} lacks the nested_blocksize or nested_offset of its scales")
    levels = parts.take(f"{name}.nested_quant_map", ("F32",), (256,))
    scales = parts.take(f"{name}.nested_absmax", ("F32",), (ceil_div(blocks, state.nested_blocksize),))
    return DoubleQuantisation(levels, scales, state.nested_blocksize, state.nested_offset)
