"""A quantised weight as a stored tensor of floats."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from gacc.launcher.checkpoint import tensor_file
from gacc.ops.layout import ceil_div
from gacc.recipes.hub.quantised.parts import Part
from gacc.recipes.hub.stored import StoredTensor

BAND = 1 << 20
"""Elements that are decoded at once, unless one row has more."""


class Decoder(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """That of the floats: a matrix, or a stack of them."""

    def band(self, matrix: int, first: int, end: int) -> Tensor:
        """The rows from `first` up to `end` of one matrix, in fp32."""


@dataclass(frozen=True)
class Dequantised(StoredTensor):
    """Its `dtype` is the one that the format's own library rounds to."""

    decoder: Decoder = field(kw_only=True)

    @classmethod
    def of(cls, codes: Part, decoder: Decoder, dtype: str) -> "Dequantised":
        stored = codes.stored
        return cls(stored.source, stored.path, stored.key, decoder.shape, dtype, decoder=decoder)

    def load(self) -> Tensor:
        return self._read(0, self.shape[0])

    def rows(self, first: int = 0, end: int | None = None) -> Iterator[Tensor]:
        for rows in self._chunks(first, end):
            yield self._read(rows.start, rows.stop)

    def _read(self, first: int, end: int) -> Tensor:
        values = torch.empty(end - first, *self.shape[1:], dtype=tensor_file.DTYPES[self.dtype], device="cpu")
        self.fill(self.key, first * self._row_size, values.view(-1))
        return values

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        height, width = self.shape[-2:]
        while len(out):
            row, skipped = divmod(offset, width)
            matrix, first = divmod(row, height)
            wanted_rows = ceil_div(skipped + len(out), width)
            end = first + min(wanted_rows, height - first, max(BAND // width, 1))
            band = self._columns(first, end).t() if self.transposed else self.decoder.band(matrix, first, end)
            values = band.reshape(-1)[skipped : skipped + len(out)]
            out[: len(values)].copy_(values.to(tensor_file.DTYPES[self.dtype]))
            out = out[len(values) :]
            offset += len(values)

    def _columns(self, first: int, end: int) -> Tensor:
        """Columns of the decoder's matrix. They cross all its rows, which are decoded a band at a time."""
        height, width = self.stored_shape
        step = max(BAND // width, 1)
        columns = torch.empty(height, end - first, dtype=torch.float32, device="cpu")
        for row in range(0, height, step):
            columns[row : row + step] = self.decoder.band(0, row, min(row + step, height))[:, first:end]
        return columns


def spread(scales: Tensor, block: int, first: int, end: int) -> Tensor:
    """The scale of each index from `first` up to `end`, where `block` of them in a row share one."""
    return scales[torch.arange(first, end, device="cpu") // block]


def unpacked(packed: Tensor, levels: tuple[float, ...], high_first: bool) -> Tensor:
    """The fp32 levels of the two 4-bit codes in each byte, which doubles the last dimension."""
    table = torch.tensor(levels, dtype=torch.float32, device="cpu")
    pairs = torch.cartesian_prod(table, table)  # By byte: the level of its high half, and that of its low half.
    if not high_first:
        pairs = pairs.flip(1)
    words = pairs.contiguous().view(torch.int64).view(-1)  # One lookup then gives both.
    found = words.index_select(0, packed.reshape(-1).int())
    return found.view(torch.float32).view(*packed.shape[:-1], -1)
