"""The weights of `model.pretrained`, read in slices. Only their headers are read until a slice is asked for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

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

    def t(self) -> "StoredTensor":
        return replace(self, transposed=not self.transposed) if len(self.shape) == 2 else self

    def require_unquantised(self) -> None:
        if self.dtype not in _UNQUANTISED:
            raise self.source.error(f"{self.key} is quantised, as {self.dtype}. Name the unquantised model.")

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
        end, step = self.shape[0] if end is None else end, max(CHUNK // max(math.prod(self.shape[1:]), 1), 1)
        for start in range(first, end, step):
            span = slice(start, min(start + step, end))
            with self.source.reading(self.path), safe_open(self.path, "pt") as file:
                chunk = file.get_slice(self.key)[:, span].t() if self.transposed else file.get_slice(self.key)[span]
            yield chunk

    def equals(self, other: "StoredTensor") -> bool:
        return self.shape == other.shape and all(map(torch.equal, self.rows(), other.rows()))

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        width = max(math.prod(self.shape[1:]), 1)
        first, skip = divmod(offset, width)
        for chunk in self.rows(first, -(-(offset + len(out)) // width)):
            run = chunk.reshape(-1)[skip : skip + len(out)]
            out[: len(run)].copy_(run)
            out, skip = out[len(run) :], 0


@dataclass(frozen=True)
class MeanRows:
    """`count` rows at the mean of a stored tensor's, so that no added token begins as a likely one."""

    stored: StoredTensor
    count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, *self.stored.shape[1:]

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        total = torch.stack([chunk.sum(0, dtype=torch.float64) for chunk in self.stored.rows()]).sum(0).reshape(-1)
        out.copy_((total / self.stored.shape[0])[torch.arange(offset, offset + len(out)) % len(total)])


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
            if length := min(max(size - offset, 0), len(out)):
                part.fill(name, offset, out[:length])
            out, offset = out[length:], max(offset - size, 0)


def grown(stored: StoredTensor, rows: int) -> StoredTensor | Joined:
    """A table with a row for each token, grown to `rows` for added tokens."""
    return Joined((stored, MeanRows(stored, rows - stored.shape[0]))) if rows > stored.shape[0] else stored


def read_headers(source: Pretrained) -> dict[str, StoredTensor] | None:
    """Each stored tensor by its unwrapped name, or None if there are no weights to read.

    Every file is opened, so every rank finds a missing or truncated one, whichever slices it needs.
    """
    if (folder := source.weights_folder()) is None:
        return None
    if method := source.config.get("quantization_config"):
        how = f" with {method['quant_method']}" if isinstance(method, dict) and "quant_method" in method else ""
        raise source.error(f"it is quantised{how}, as its quantization_config says. Name the unquantised model.")
    return {name: x for file in source.files(folder) for name, x in headers_in(source, folder / file).items()}


def headers_in(source: Pretrained, path: Path) -> dict[str, StoredTensor]:
    found = {}
    with source.reading(path), safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118  (It is no dict.)
            header = file.get_slice(key)
            found[weights.unwrapped(key)] = StoredTensor(
                source, path, key, tuple(header.get_shape()), header.get_dtype()
            )
    return found
