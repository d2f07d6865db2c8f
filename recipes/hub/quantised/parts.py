"""The tensors that a quantised weight is stored as: its codes, its scales and so on. They may lie in several files."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gacc.launcher.checkpoint import tensor_file
from gacc.launcher.errors import InputError
from gacc.recipes.hub.source import Pretrained
from gacc.recipes.hub.stored import StoredTensor

FLOATS = ("F32", "BF16", "F16")
_DTYPES = tensor_file.DTYPES | {"F8_E8M0": torch.float8_e8m0fnu}
_ADVICE = "Fetch or copy the model again, or name the unquantised one."


@dataclass(frozen=True)
class Part:
    """A stored tensor and its place in its file.

    `safe_open` would parse the file's header for each read, and a 4-bit mixture of experts has headers of megabytes.
    """

    stored: StoredTensor
    start: int
    """The position of its first byte."""

    def mapped(self) -> Tensor:
        """The whole tensor, of which only the pages that are used get read. They are resident until it is dropped."""
        stored = self.stored
        dtype = _DTYPES[stored.dtype]
        with stored.source.reading(stored.path):
            data = np.memmap(stored.path, np.uint8, "c", self.start, (size_in_bytes(stored),))
        return torch.from_numpy(data).view(dtype).view(stored.shape)


def size_in_bytes(stored: StoredTensor) -> int:
    return math.prod(stored.shape) * _DTYPES[stored.dtype].itemsize


class Parts:
    """A model's stored tensors, from which a format takes those that make up its weights."""

    def __init__(self, source: Pretrained, stored: Mapping[str, StoredTensor]) -> None:
        self.source = source
        self.left = dict(stored)
        self._starts: dict[Path, dict[str, int]] = {}

    def take(self, name: str, dtypes: Collection[str], shape: Sequence[int] | None = None) -> Part:
        """Refuses a part that is missing or empty, or has another dtype or shape."""
        stored = self.left.pop(name, None)
        if stored is None:
            raise self.error(f"its weights lack {name}")
        if stored.dtype not in dtypes:
            raise self.error(f"{name} has the dtype {stored.dtype}, and needs {' or '.join(dtypes)}")
        if shape is not None and stored.shape != tuple(shape):
            raise self.error(f"{name} has the wrong shape, {stored.shape}, and its weight calls for {tuple(shape)}")
        if 0 in stored.shape:
            raise self.error(f"{name} is empty")
        if stored.path not in self._starts:
            with self.source.reading(stored.path):
                self._starts[stored.path] = _starts_in(stored.path)
        return Part(stored, self._starts[stored.path][stored.key])

    def plain(self) -> dict[str, StoredTensor]:
        """The tensors that were not taken, such as those of the modules that the quantiser skipped."""
        for name, stored in self.left.items():
            if name.endswith("weight") and not stored.is_float:
                raise self.error(f"{name} has the dtype {stored.dtype}, and its scales are missing")
        return self.left

    def error(self, problem: str) -> InputError:
        assert self.source.quantisation is not None
        return self.source.error(f"it is quantised with {self.source.quantisation.method}, but {problem}. {_ADVICE}")


def _starts_in(path: Path) -> dict[str, int]:
    """Where each tensor starts, in a file that `safe_open` has accepted."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    return {key: 8 + length + entry["data_offsets"][0] for key, entry in entries.items()}
