"""A stream's samples as bytes, whatever they are made of: to tell them apart, and to send them to workers."""

import dataclasses
import hashlib
import io
import pickle
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_PLAIN = {str, bytes, int, float, bool}


def digest(sample: Any) -> str:
    """A digest of a sample's arrays, images, numbers and texts. Of any other object it takes only the type."""
    hashed = hashlib.sha256()
    for chunk in _chunks(sample):
        hashed.update(chunk)
    return hashed.hexdigest()[:16]


def _chunks(value: Any) -> Iterator[bytes]:
    """The bytes that a digest is taken of. Checkpoints store digests, so these must not change."""
    if _is_plain(value):
        yield ascii(value).encode()
    elif _is_dense(value):
        yield _bytes_of(value).tobytes()
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != "O":  # An array of objects holds addresses.
        yield value.tobytes()
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from _chunks(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _chunks(item)
    elif dataclasses.is_dataclass(value):
        yield from _chunks([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, SimpleNamespace):
        yield from _chunks(vars(value))
    else:
        yield from _chunks(type(value).__name__)


def _is_plain(value: Any) -> bool:
    """Whether a value is a number or a text, or a list of those, which is quicker to take at once."""
    if type(value) is list:
        return set(map(type, value)) <= _PLAIN
    return type(value) in _PLAIN


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def _bytes_of(tensor: Tensor) -> Any:
    """A NumPy array of the tensor's bytes, in the order of its elements."""
    contiguous = tensor.new_empty(tensor.shape, device="cpu").copy_(tensor.detach())
    return contiguous.view(-1).view(torch.uint8).numpy()


def _from_bytes(raw: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(raw))
    return tensor


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Sends a tensor's own elements. torch would send all that it is a view of, in shared memory of its own."""
        if not _is_dense(value):
            return NotImplemented
        return _from_bytes, (_bytes_of(value), value.dtype, value.shape)


def pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
