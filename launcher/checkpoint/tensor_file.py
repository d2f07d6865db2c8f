"""The bytes of a safetensors file, in bounded memory.

The library's `save_file` needs all the tensors at once, and its reader maps the file, whose pages then stay resident.
"""

import ctypes
import json
import math
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

_CODES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8", torch.bool: "BOOL",
}  # fmt: skip
DTYPES = {code: dtype for dtype, code in _CODES.items()}

CHUNK_BYTES = 1 << 22
"""The most that is read at once for a tensor of another dtype or device."""


def can_store(dtype: torch.dtype) -> bool:
    return dtype in _CODES


def header(tensors: Mapping[str, tuple[torch.dtype, Sequence[int]]], metadata: Mapping[str, str] = {}) -> bytes:
    """What comes before tensors of these dtypes and shapes, which follow in this order. Put the widest dtypes first."""
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start = end
        end += math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def raw(tensor: Tensor) -> memoryview:
    """A CPU tensor's bytes, with no copy if it is contiguous."""
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


class TensorFile:
    """An open file, which stays readable if it is removed. Reading raises EOFError if it has been cut short."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        length = bytearray(8)
        self._read(0, memoryview(length))
        text = bytearray(int.from_bytes(length, "little"))
        self._read(8, memoryview(text))
        entries = {name: entry for name, entry in json.loads(text).items() if name != "__metadata__"}
        self.shapes = {name: tuple(entry["shape"]) for name, entry in entries.items()}
        self._tensors = {
            name: (DTYPES[entry["dtype"]], 8 + len(text) + entry["data_offsets"][0]) for name, entry in entries.items()
        }

    def fill(self, name: str, offset: int, out: Tensor) -> None:
        """Copies a slice of the flattened tensor `name`, from `offset` on, into `out`."""
        dtype, start = self._tensors[name]
        if type(out) is Tensor and out.is_cpu and out.dtype == dtype and out.is_contiguous():
            # Not `raw`: once numpy has seen a tensor, its storage can never be resized.
            memory = (ctypes.c_char * out.nbytes).from_address(out.data_ptr())
            self._read(start + offset * dtype.itemsize, memoryview(memory))
            return
        step = CHUNK_BYTES // dtype.itemsize
        buffer = torch.empty(min(step, len(out)), dtype=dtype, device="cpu")
        for first in range(0, len(out), step):
            chunk = buffer[: len(out) - first]
            self.fill(name, offset + first, chunk)
            out[first : first + step].copy_(chunk)

    def _read(self, position: int, memory: memoryview) -> None:
        while len(memory):
            count = os.preadv(self._descriptor, [memory[: 1 << 30]], position)
            if not count:
                raise EOFError
            position += count
            memory = memory[count:]
