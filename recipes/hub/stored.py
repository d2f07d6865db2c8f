"""The weights of `model.pretrained`, read in slices. Only their headers are read until a slice is asked for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from torch import Tensor

from gacc.launcher.checkpoint import tensor_file
from gacc.launcher.checkpoint.lazy_state import LazyTensor
from gacc.recipes.hub import weights
from gacc.recipes.hub.source import Pretrained

CHUNK = 1 << 22
"""Elements read with one mapping of a file. Mapped pages count as resident until it is closed."""

_UNQUANTISED = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class StoredTensor:
    """One tensor in a file, as a `WeightSource`."""

    source: Pretrained
    path: Path
    key: str
    """Its name in the file."""
    stored_shape: tuple[int, ...]
    dtype: str
    """The file's name for it, such as `BF16`."""
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape[::-1] if self.transposed else self.stored_shape

    @property
    def is_float(self) -> bool:
        """Whether its values need no scale. Those of fp8 do."""
        return self.dtype in _UNQUANTISED

    @property
    def _row_size(self) -> int:
        return max(math.prod(self.shape[1:]), 1)

    def t(self) -> Self:
        return replace(self, transposed=not self.transposed) if len(self.shape) == 2 else self

    def require_unquantised(self) -> None:
        if not self.is_float:
            raise self.source.error(
                f"{self.key} is quantised, as {self.dtype}, and its config.json does not say how. Restore the "
                "quantization_config that the weights were saved with, or name the unquantised model."
            )

    def load(self) -> Tensor:
        """The whole tensor, in its stored dtype."""
        with self.source.reading(self.path), safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_tensor(self.key)
        return tensor.t() if self.transposed else tensor

    def lazy(self) -> LazyTensor:
        if self.dtype not in tensor_file.DTYPES:
            self.require_unquantised()
        return LazyTensor(torch.empty(self.shape, dtype=tensor_file.DTYPES[self.dtype], device="meta"), self.load)

    def rows(self, first: int = 0, end: int | None = None) -> Iterator[Tensor]:
        """The rows from `first` up to `end`, in chunks. A scalar counts as one row."""
        if not self.shape:
            yield self.load()[None]
            return
        for rows in self._chunks(first, end):
            with self.source.reading(self.path), safe_open(self.path, "pt") as file:
                stored = file.get_slice(self.key)
                chunk = stored[:, rows].t() if self.transposed else stored[rows]
            yield chunk

    def _chunks(self, first: int, end: int | None) -> Iterator[slice]:
        if end is None:
            end = self.shape[0]
        rows_per_chunk = max(CHUNK // self._row_size, 1)
        for start in range(first, end, rows_per_chunk):
            yield slice(start, min(start + rows_per_chunk, end))

    def equals(self, other: "StoredTensor") -> bool:
        return self.shape == other.shape and all(map(torch.equal, self.rows(), other.rows()))

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        first_row, skipped = divmod(offset, self._row_size)
        last_row = (offset + len(out) - 1) // self._row_size
        for chunk in self.rows(first_row, last_row + 1):
            values = chunk.reshape(-1)[skipped : skipped + len(out)]
            out[: len(values)].copy_(values)
            out = out[len(values) :]
            skipped = 0


@dataclass(frozen=True)
class MeanRows:
    """`count` rows at the mean of a stored tensor's, so that no added token begins as a likely one."""

    stored: StoredTensor
    count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, *self.stored.shape[1:]

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        chunk_sums = [chunk.sum(0, dtype=torch.float64) for chunk in self.stored.rows()]
        mean = torch.stack(chunk_sums).sum(0).reshape(-1) / self.stored.shape[0]
        columns = torch.arange(offset, offset + len(out)) % len(mean)
        out.copy_(mean[columns])


@dataclass(frozen=True)
class Joined:
    """Stored tensors one after another, as a `WeightSource`: concatenated along their rows, or stacked."""

    parts: tuple["StoredTensor | MeanRows | Joined", ...]

    @property
    def shape(self) -> tuple[int]:
        return (sum(math.prod(part.shape) for part in self.parts),)

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        for part in self.parts:
            size = math.prod(part.shape)
            length = min(max(size - offset, 0), len(out))
            if length:
                part.fill(name, offset, out[:length])
            out = out[length:]
            offset = max(offset - size, 0)


def grown(stored: StoredTensor, rows: int) -> StoredTensor | Joined:
    """A table with a row for each token, grown to `rows` for added tokens."""
    added = rows - stored.shape[0]
    if added <= 0:
        return stored
    return Joined((stored, MeanRows(stored, added)))


def headers_in(source: Pretrained, path: Path) -> dict[str, StoredTensor]:
    """The tensors of one file, by their unwrapped names."""
    tensors = {}
    with source.reading(path), safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118  (It is no dict.)
            header = file.get_slice(key)
            shape = tuple(header.get_shape())
            tensors[weights.unwrapped(key)] = StoredTensor(source, path, key, shape, header.get_dtype())
    return tensors
