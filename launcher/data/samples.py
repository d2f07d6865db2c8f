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
    for part in _parts(sample):
        hashed.update(part)
    return hashed.hexdigest()[:16]


def _parts(value: Any) -> Iterator[bytes]:
    if set(map(type, value if type(value) is list else [value])) <= _PLAIN:  # A list of ids is taken at once.
        yield ascii(value).encode()
    elif _is_dense(value):
        yield _bytes_of(value).tobytes()
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != "O":
        yield value.tobytes()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(item)
    elif dataclasses.is_dataclass(value):
        yield from _parts([getattr(value, field.name) for field in dataclasses.fields(value)])
    else:
        yield from _parts(vars(value) if isinstance(value, SimpleNamespace) else type(value).__name__)


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.new_empty(tensor.shape, device="cpu").copy_(tensor.detach()).view(-1).view(torch.uint8).numpy()


def _from_bytes(raw: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(raw))
    return tensor


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Sends a tensor's own elements. torch would send all that it is a view of, in shared memory of its own."""
        return (_from_bytes, (_bytes_of(value), value.dtype, value.shape)) if _is_dense(value) else NotImplemented


def pickled(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
