"""Quantising weights as they are read, so that a rank never holds more of them in floats than one chunk."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from gacc.launcher.model.first_weights import BLOCK, WeightSource, in_chunks
from gacc.launcher.model.quantised import CODES, SCALES, Form
from gacc.ops import nf4

CHUNK_BLOCKS = BLOCK // nf4.BLOCK
"""The blocks that are read at once."""


class Quantising:
    """A `WeightSource` that also gives the codes and the scales of some weights of another.

    A slice may start and end anywhere. The blocks that it touches are read whole, so the layout changes no bit.
    """

    def __init__(self, source: WeightSource, forms: Mapping[str, Form]) -> None:
        """`forms` has the weights to quantise, all of which `source` must have."""
        self._source = source
        self._forms = forms
        self._known_scales: tuple[str, range, Tensor] | None = None
        """The weight whose codes were filled last, their blocks and their scales. They spare a second reading."""

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        if name.endswith(CODES) and name.removesuffix(CODES) in self._forms:
            self._fill_codes(name.removesuffix(CODES), offset, out)
        elif name.endswith(SCALES) and name.removesuffix(SCALES) in self._forms:
            self._fill_scales(name.removesuffix(SCALES), offset, out)
        else:
            self._source.fill(name, offset, out)

    @in_chunks()
    def _fill_codes(self, name: str, offset: int, out: Tensor) -> None:
        if not len(out):
            return
        blocks = range(offset // nf4.BLOCK_BYTES, (offset + len(out) - 1) // nf4.BLOCK_BYTES + 1)
        all_scales = out.new_empty(len(blocks), dtype=torch.float32)
        for first, codes, scales in self._chunks(name, blocks, out.device):
            _copy_overlap(out, offset, codes, first * nf4.BLOCK_BYTES)
            _copy_overlap(all_scales, blocks.start, scales, first)
        self._known_scales = name, blocks, all_scales

    @in_chunks()
    def _fill_scales(self, name: str, offset: int, out: Tensor) -> None:
        wanted = range(offset, offset + len(out))
        missing = [wanted]
        if self._known_scales is not None and self._known_scales[0] == name:
            _, known, scales = self._known_scales
            _copy_overlap(out, offset, scales, known.start)
            before = range(wanted.start, min(wanted.stop, known.start))
            after = range(max(wanted.start, known.stop), wanted.stop)
            missing = [before, after]
        self._known_scales = None
        for blocks in missing:
            for first, _, scales in self._chunks(name, blocks, out.device):
                _copy_overlap(out, offset, scales, first)

    def _chunks(self, name: str, blocks: range, device: torch.device) -> Iterator[tuple[int, Tensor, Tensor]]:
        """The first block, the codes and the scales of each chunk. They are worked out on `device`."""
        if not blocks:
            return
        form = self._forms[name]
        size = math.prod(form.shape)
        if form.is_transposed:  # Any slice of the transpose has a part of every stored row.
            whole = torch.empty(form.shape, dtype=torch.float32, device="cpu")
            self._source.fill(name, 0, whole.view(-1))
            values = whole.t().flatten()[blocks.start * nf4.BLOCK : blocks.stop * nf4.BLOCK]
            yield _quantised(blocks.start, values.to(device))
            return
        buffer = torch.empty(min(len(blocks), CHUNK_BLOCKS) * nf4.BLOCK, dtype=torch.float32, device="cpu")
        for first in blocks[::CHUNK_BLOCKS]:
            start = first * nf4.BLOCK
            stop = min(min(first + CHUNK_BLOCKS, blocks.stop) * nf4.BLOCK, size)
            values = buffer[: stop - start]
            self._source.fill(name, start, values)
            yield _quantised(first, values.to(device))


def _quantised(first: int, values: Tensor) -> tuple[int, Tensor, Tensor]:
    codes, scales = nf4.quantise(values)
    return first, codes.view(-1), scales.view(-1)


def _copy_overlap(out: Tensor, out_start: int, values: Tensor, values_start: int) -> None:
    """Copies what two slices of one tensor have in common. Each comes with its offset in that tensor."""
    low = max(out_start, values_start)
    high = min(out_start + len(out), values_start + len(values))
    if low < high:
        out[low - out_start : high - out_start] = values[low - values_start : high - values_start]
